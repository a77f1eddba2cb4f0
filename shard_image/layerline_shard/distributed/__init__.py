"""Tensor parallelism: how the ranks of a group connect to each other and run their collectives."""
