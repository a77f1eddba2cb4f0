"""Says when a GPU streams routed experts from host memory, so that the shard and the planner agree."""

import math

from layerline.models.ggml_types import TensorType
from layerline.protocol.shard_state import HostSpeeds

_STREAMED_NAMES = "MXFP4 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS"
# A layer streams only if all its experts' matrices are of these types.
STREAMED_TYPES = frozenset(TensorType[name] for name in _STREAMED_NAMES.split())
# The weights are read, written to a pinned buffer, and read from there by the GPU.
_HOST_CROSSINGS = 3


def streaming_rate(speeds: HostSpeeds) -> float:
    """Returns the bytes of experts that reach the GPU in a second."""
    return min(speeds.upload_bytes_per_second, speeds.bytes_per_second / _HOST_CROSSINGS)


def min_streamed_rows(count: int, used: int, bytes_per_weight: float, speeds: HostSpeeds) -> int:
    """Returns from how many rows streaming all `count` experts beats multiplying `used` a row on the CPU."""
    return math.ceil(count / used * bytes_per_weight * speeds.macs_per_second / streaming_rate(speeds))
