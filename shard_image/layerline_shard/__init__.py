"""The shard: a worker that starts empty, loads the layers it is told to, and runs steps through them.

This package is internal.
"""

import os

# Plans fill a GPU almost completely, which leaves no room for the gaps between torch's fixed-size segments.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
# A lost rank must abort only its NCCL group. The other ranks' processes must survive, and keep their weights.
os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
