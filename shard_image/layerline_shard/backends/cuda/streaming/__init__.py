"""Runs experts that live in host memory on the GPU, with the bits that the CPU kernels give."""
