"""Calls the Kubernetes API server, and reads what it says of pods and resources."""
