"""Lets SGLang, which imports one name from vLLM on a plain CPU, run without it."""
