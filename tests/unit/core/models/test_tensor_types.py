"""The supported tensor types and their sizes, compared with the `gguf` package."""

import numpy as np
import pytest

from layerline.errors import LayerlineError
from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import check_type, kv_row_bytes
from support.blocks import newer_quants


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_a_type_loads_if_gguf_can_dequantise_it(kind):
    tensor, quants = TensorInfo("blk.0.ffn_up.weight", (1, 256), kind, 0), newer_quants()
    try:
        quants.dequantize(np.zeros((1, tensor.row_bytes), np.uint8), quants.GGMLQuantizationType(kind))
    except NotImplementedError:
        with pytest.raises(LayerlineError, match=f"blk.0.ffn_up.weight has type {kind.name}; supported are"):
            check_type(tensor)
    else:
        check_type(tensor)


def test_kv_rows():
    assert [kv_row_bytes(kind, 64) for kind in ("f32", "f16", "bf16", "q8_0", "q4_0")] == [
        256,
        128,
        128,
        68,
        36,
    ]
    with pytest.raises(LayerlineError, match=r"q4_0 needs a head size that is a multiple of 32, .* is 80"):
        kv_row_bytes("q4_0", 80)
    with pytest.raises(LayerlineError, match="100 is not a multiple of 16"):
        kv_row_bytes("f16", 100)
