"""Runs the operator's process, and reconciles each resource and each of its replicas."""
