"""The memory of the paged KV cache. The coordinator decides what each page holds."""
