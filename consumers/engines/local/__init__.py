"""An engine for any Hugging Face causal model, on torch."""
