"""The `triton` backend, for NVIDIA GPUs. It needs Triton, so it is imported only when it is chosen."""
