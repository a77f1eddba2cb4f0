"""What the operator, the coordinator and the shards share. Internal: see docs/architecture.md."""
