"""The `native` backend, which runs the C++ kernels of shard_image/native/cpu on a CPU."""
