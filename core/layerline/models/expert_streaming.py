"""Says when a GPU streams routed experts from host memory, so that the shard and the planner agree."""

import math

from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.tensor_types import SUPPORTED_TYPES
from layerline.protocol.shard_state import HostSpeeds

# A layer streams only if all its experts' matrices are of these types, which are the quantised ones.
STREAMED_TYPES = frozenset(kind for kind in SUPPORTED_TYPES if BLOCK_SIZES[kind][0] > 1)
# Experts cross the bus in pieces of at least this size, through this many pinned buffers.
LEAST_PIECE_BYTES, PINNED_PIECES = 64 << 20, 2
# The GPU unpacks a piece's weights to under 1.5 bytes each, so their number is limited too.
WEIGHTS_A_PIECE_BYTE = 2
# The weights are read, written to a pinned buffer, and read from there by the GPU.
_HOST_CROSSINGS = 3


def can_stream(card: str) -> bool:
    """Whether Triton can multiply bytes on a kind of card, such as sm_90. It cannot before Ampere."""
    return not card.startswith("sm_") or int(card.removeprefix("sm_")) >= 80


def streaming_rate(speeds: HostSpeeds) -> float:
    """Returns the bytes of experts that reach the GPU in a second."""
    return min(speeds.upload_bytes_per_second, speeds.bytes_per_second / _HOST_CROSSINGS)


def min_streamed_rows(count: int, used: int, bytes_per_weight: float, speeds: HostSpeeds) -> int:
    """Returns from how many rows streaming all `count` experts beats multiplying `used` a row on the CPU."""
    return math.ceil(count / used * bytes_per_weight * speeds.macs_per_second / streaming_rate(speeds))


def piece_bytes_for(matrix_bytes: int, matrix_weights: int, least: int = LEAST_PIECE_BYTES) -> int:
    """Returns the size of a piece that holds one expert's matrix. Torch pins memory in powers of two."""
    return max(least, 1 << (max(matrix_bytes, matrix_weights // WEIGHTS_A_PIECE_BYTE) - 1).bit_length())


def streaming_workspace_bytes(piece_bytes: int, rows: int, used: int, width: int, inner: int) -> int:
    """Returns the most memory of the GPU that streaming one layer takes, its result included."""
    pieces = (PINNED_PIECES + 3 * WEIGHTS_A_PIECE_BYTE // 2) * piece_bytes
    return pieces + rows * (7 * width + used * max(11 * inner, 3 * inner + 4 * width))
