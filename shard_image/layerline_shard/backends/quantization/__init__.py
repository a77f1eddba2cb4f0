"""Converts between float32 and GGUF's block types in plain torch, for all the backends."""
