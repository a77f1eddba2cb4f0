"""The source's process, and the HTTP server from which shards fetch tensors."""
