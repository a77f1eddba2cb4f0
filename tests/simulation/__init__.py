"""A deterministic simulation: the real operator and coordinators over fake Kubernetes and fake shards."""
