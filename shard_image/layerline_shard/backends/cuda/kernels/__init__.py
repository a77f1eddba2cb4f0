"""The Triton kernels. Only a parameter in capitals makes Triton compile another variant."""
