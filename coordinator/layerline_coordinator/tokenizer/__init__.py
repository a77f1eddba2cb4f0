"""Converts between text and token ids, as a GGUF's metadata or the user's tokenizer files say."""
