"""Between text and token ids, from nothing but a GGUF's metadata."""
