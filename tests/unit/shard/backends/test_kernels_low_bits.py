"""What the tests of every type leave out: rare codes, stacks of few bits, and the bytes on a GPU."""

import numpy as np
import pytest

from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import SUPPORTED_TYPES, loaded_bytes
from support.blocks import dequantized, random_rows
from support.dry_gpu import DryGpu
from support.ops import assert_close, backend, every_backend, matrix, on


def assert_loses_nothing(ops, kind, data):
    expected = dequantized(data, kind)
    loaded = ops.load_matrix(TensorInfo("m", expected.shape, kind, 0), [data])
    np.testing.assert_array_equal(ops.embed(loaded, np.arange(len(data))).cpu().numpy(), expected)


@every_backend
def test_fp8_has_every_code(name):
    assert_loses_nothing(backend(name), Type.F8_E4M3, np.arange(256, dtype=np.uint8).reshape(8, 32))


@every_backend
def test_nvfp4_has_every_scale(name):
    data = random_rows(Type.NVFP4, 64, 64, np.random.default_rng(1))
    data[:, :4] = np.arange(256).reshape(64, 4)
    assert_loses_nothing(backend(name), Type.NVFP4, data)


@every_backend
@pytest.mark.parametrize("kind", [Type.IQ1_M, Type.IQ2_XXS, Type.NVFP4], ids=lambda kind: kind.name)
def test_a_stacks_matrix_may_start_inside_a_panel(name, kind):
    ops, rng = backend(name), np.random.default_rng(2)
    stack, weights = matrix(ops, kind, (2, 24, 512), rng)
    for tokens in (1, 5):
        x = rng.standard_normal((tokens, 2, 512))
        expected = np.einsum("thd,hrd->thr", x, weights).reshape(tokens, -1)
        assert_close(ops.project_heads(on(ops, x), stack), expected, 0.02)


@pytest.mark.parametrize("kind", SUPPORTED_TYPES, ids=lambda kind: kind.name)
def test_a_gpu_holds_no_more_than_the_planner_counts(kind):
    info = TensorInfo("m", (3, 32, 768), kind, 0)
    assert info.size <= DryGpu().load_matrix(info, []).held.nbytes <= loaded_bytes(info) <= 1.1 * info.size
