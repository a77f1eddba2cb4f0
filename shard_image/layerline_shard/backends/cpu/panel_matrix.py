"""A matrix in the CPU kernels' layout, whose memory another device may copy."""

import numpy as np
from numpy.typing import NDArray

from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends._native import Matrix


class PanelMatrix(Matrix):
    """A `Matrix` that tells its type and its memory, so that experts can be streamed to a GPU."""

    def __init__(self, instruction_set: str, info: TensorInfo, memory: NDArray[np.uint8]) -> None:
        super().__init__(instruction_set, info.type, info.rows, info.columns, memory)
        self.type, self.memory = info.type, memory
