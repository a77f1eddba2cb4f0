"""Fetches a model's tensors from the disk cache, a neighbouring shard or the model's source."""
