"""Converts a model's tokenizer files to a GGUF's vocabulary."""
