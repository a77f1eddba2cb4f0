"""The shard's processes and its gRPC service, which turns the coordinator's requests into work."""
