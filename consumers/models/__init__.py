"""Hugging Face models on torch, as both the local engine and the trainer run them."""
