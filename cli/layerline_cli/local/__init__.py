"""Local mode, which runs a model on child processes or on shards started by hand, with no Kubernetes."""
