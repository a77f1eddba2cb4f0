"""The back end `native`, which runs the C++ kernels of shard_image/native/cpu on a CPU."""
