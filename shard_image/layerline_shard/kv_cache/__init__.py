"""The memory of the cache groups: KV pages and recurrent state. The coordinator decides what each holds."""
