"""Owns the pods of each InferenceCluster, and feeds them to the core's control loop."""
