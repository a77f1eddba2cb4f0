"""Between text and token ids, from a GGUF's metadata and any files that the user supplies instead."""
