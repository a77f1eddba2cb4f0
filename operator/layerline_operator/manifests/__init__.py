"""Turns a spec into Kubernetes objects. Nothing here does I/O."""
