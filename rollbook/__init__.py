"""Rollbook: a durable data pipeline for reinforcement learning on language models."""
