"""The supported tensor types and their sizes, compared with the `gguf` package."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from layerline.errors import LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import check_type, kv_row_bytes, type_notes


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_a_type_loads_if_gguf_can_dequantise_it(kind):
    tensor = TensorInfo("blk.0.ffn_up.weight", (1, 256), kind, 0)
    try:
        gguf.dequantize(np.zeros((1, tensor.row_bytes), np.uint8), kind)
    except NotImplementedError:
        with pytest.raises(LayerlineError, match=f"blk.0.ffn_up.weight has type {kind.name}; supported are"):
            check_type(tensor)
    else:
        check_type(tensor)


def test_the_note_names_the_widened_types_and_their_cost():
    fast, *slow = (TensorInfo("m", (1024, 1024), kind, 0) for kind in (Type.Q4_K, Type.IQ2_XS, Type.IQ1_S))
    assert type_notes([fast]) == ()
    (note,) = type_notes([fast, *slow])
    assert "IQ1_S, IQ2_XS have" in note and "in 2.1 MiB where the file has 496" in note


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
