"""Tests the codebooks, the 16-bit sums and the strips of the C++ kernels for low-bit types."""

import gguf
import numpy as np
import pytest
import torch

from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.interface import Linear
from layerline_shard.weights.byte_streams import cut_out
from support.blocks import LOW_BIT_TYPES, dequantized, random_rows
from support.ops import NATIVE, assert_close, backend, every_instruction_set, matrix, on

# These are the columns of a grid's entry, and how many entries it has.
GRIDS = {Type.TQ1_0: (8, 3**8)} | {
    kind: getattr(gguf.quants, kind.name).grid_shape[::-1] for kind in LOW_BIT_TYPES if "IQ" in kind.name
}


@every_instruction_set
@pytest.mark.parametrize("kind", GRIDS, ids=lambda kind: kind.name)
def test_every_entry_of_a_grid_has_a_code(name, kind):
    # With 24 draws for each entry, the chance that one is left out is under a millionth.
    (columns, entries), ops = GRIDS[kind], backend(name)
    shape = 24 * entries * columns // 4096 + 1, 4096
    loaded, weights = matrix(ops, kind, shape, np.random.default_rng(0))
    np.testing.assert_array_equal(ops.embed(loaded, np.arange(shape[0])), weights)


@every_instruction_set
@pytest.mark.parametrize("kind", LOW_BIT_TYPES, ids=lambda kind: kind.name)
def test_a_token_with_a_rows_own_signs_does_not_overflow(name, kind):
    ops, rng = backend(name), np.random.default_rng(1)
    # A block of one repeated byte repeats an entry, and some of those have only the largest level.
    data = np.concatenate([random_rows(kind, 1, 256, rng, fill) for fill in range(0, 256, 5)])
    weights = dequantized(data, kind).astype(np.float64)
    loaded, x = ops.load_matrix(TensorInfo("m", weights.shape, kind, 0), [data]), np.sign(weights)
    assert_close(ops.project(on(ops, x), None, [Linear(loaded)]), x @ weights.T, 1e-6)


@every_instruction_set
@pytest.mark.parametrize("kind", [Type.IQ1_M, Type.IQ3_S, Type.Q1_0, Type.NVFP4], ids=lambda kind: kind.name)
def test_a_long_prompt_through_a_stack_gives_the_bits_of_single_tokens(name, kind):
    # The second matrix starts inside a panel, the last strip may be short, and the tokens are two spans.
    ops, rng, columns = backend(name), np.random.default_rng(2), 256 + BLOCK_SIZES[kind][0]
    stack, weights = matrix(ops, kind, (2, 37, columns), rng)
    x = rng.standard_normal((259, 2, columns))
    ops.use_threads(2)
    whole = ops.project_heads(on(ops, x), stack).clone()
    assert_close(whole, np.einsum("thd,hrd->thr", x, weights).reshape(len(x), -1), 0.02)
    for token in (0, 255, 256, 258):
        assert torch.equal(ops.project_heads(on(ops, x[token : token + 1]), stack)[0], whole[token])


@every_instruction_set
def test_one_product_takes_its_input_in_every_form(name):
    ops, rng = backend(name), np.random.default_rng(3)
    linears = [Linear(matrix(ops, kind, (5, 256), rng)[0]) for kind in (Type.Q2_K, *LOW_BIT_TYPES, Type.F16)]
    for tokens in (3, 11):
        x = on(ops, rng.standard_normal((tokens, 256)))
        apart = [ops.project(x, None, [linear]).clone() for linear in linears]
        assert torch.equal(ops.project(x, None, linears), torch.cat(apart, 1))


@pytest.mark.parametrize("kind", [*LOW_BIT_TYPES, Type.F8_E4M3], ids=lambda kind: kind.name)
def test_a_rank_holds_its_own_rows_and_columns(kind):
    ops, block = backend(NATIVE[0]), BLOCK_SIZES[kind][0]
    whole, rng = TensorInfo("m", (40, 5 * block), kind, 0), np.random.default_rng(4)
    data = random_rows(kind, *whole.shape, rng)
    rows, columns = [range(3, 12), range(23, 32)], [range(block, 2 * block), range(3 * block, 5 * block)]
    expected = dequantized(data, kind)[np.ix_(np.concatenate(rows), np.concatenate(columns))]
    own = cut_out(np.array_split(data, 4), whole, rows, columns)
    loaded = ops.load_matrix(TensorInfo("m", expected.shape, kind, 0), own)
    x = rng.choice([-1.0, 1.0], (2, 3 * block))
    assert_close(ops.project(on(ops, x), None, [Linear(loaded)]), x @ expected.T, 1e-6)


@every_instruction_set
@pytest.mark.parametrize("kind", [Type.IQ1_M, Type.IQ2_XXS, Type.Q2_0], ids=lambda kind: kind.name)
def test_an_outlier_costs_only_its_own_32_columns_their_precision(name, kind):
    ops, rng = backend(name), np.random.default_rng(5)
    loaded, weights = matrix(ops, kind, (40, 256), rng)
    x = rng.standard_normal((9, 256))
    x[:, 32:64] = 0
    x[:, 40] = 5000
    error = ops.project(on(ops, x), None, [Linear(loaded)]).numpy() - x @ weights.T
    assert error.std() < 0.02 * (np.delete(x, 40, 1) @ np.delete(weights, 40, 1).T).std()


@every_instruction_set
@pytest.mark.parametrize("kind", [Type.IQ2_XXS, Type.NVFP4, Type.Q2_K, Type.Q4_K], ids=lambda kind: kind.name)
def test_a_huge_outlier_leaves_its_neighbours_their_effect_in_any_batch(name, kind):
    ops, rng = backend(name), np.random.default_rng(6)
    loaded, weights = matrix(ops, kind, (70, 1024), rng)
    x = rng.standard_normal((19, 1024))
    x[[0, 11, 18], [40, 700, 1023]] = 1000

    def product(rows):
        return ops.project(on(ops, rows), None, [Linear(loaded)]).numpy().copy()

    together = product(x)
    for row in (0, 11, 18):
        ordinary = np.where(x[row] == 1000, 0, x[row]) @ weights.T
        assert np.linalg.norm(together[row] - x[row] @ weights.T) < 0.02 * np.linalg.norm(ordinary)
    assert np.array_equal(product(x[8:13]), together[8:13])
    assert np.array_equal(np.concatenate([product(row[None]) for row in x]), together)
