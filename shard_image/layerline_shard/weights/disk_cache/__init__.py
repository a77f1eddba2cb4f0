"""The cache of tensors and GGUF headers on a shard's disk, which several shards may share."""
