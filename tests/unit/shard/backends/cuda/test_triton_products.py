"""Tests the GPU's products: their arithmetic, their one answer, and their launches."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from layerline.models.features import Activation
from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.ggml_types import TensorType as Type
from layerline.models.tensor_types import SUPPORTED_TYPES
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cuda import matmul
from layerline_shard.backends.cuda.device_batch import to_device_batch
from layerline_shard.backends.cuda.experts import ExpertChoice
from layerline_shard.backends.cuda.launcher import Architecture
from layerline_shard.backends.cuda.product_tiles import tiles_for
from layerline_shard.backends.interface import FeedForward, LayerRequirements, Linear, Norm
from support import synthetic_model
from support.dry_gpu import DryGpu
from support.ops import activated, assert_close, backend, matrix, normalised, on

only_interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="imitates other cards")


def types(*quick):
    """Parametrises over all types, of which only the `quick` are not long tests."""
    marks = {kind: () if kind in quick else pytest.mark.long for kind in SUPPORTED_TYPES}
    return pytest.mark.parametrize("kind", [pytest.param(k, marks=m, id=k.name) for k, m in marks.items()])


def two_parts(kind):
    """Returns a width of two parts, which ends inside a turn of the loop if the type allows that."""
    block = BLOCK_SIZES[kind][0]
    return 256 + 13 if block == 1 else 1024 + block


def with_processors(ops, count):
    """With many processors each part has a program of its own, and with none a program takes all."""
    ops.launch = replace(ops.launch, processors=count)


def rows_and_their_rounding(rng, tokens, columns):
    """Returns rows whose groups differ a hundredfold in size, and what they round to. None is near a tie."""
    codes = rng.integers(-126, 127, (tokens, columns)).astype(np.float64)
    noise = rng.uniform(-0.4, 0.4, codes.shape)
    codes[:, ::32], noise[:, ::32] = 127 * rng.choice([-1, 1], codes[:, ::32].shape), 0
    steps = (10 ** rng.uniform(-3, -1, codes[:, ::32].shape)).repeat(32, 1)[:, :columns]
    return (codes + noise) * steps, codes * steps


@types(Type.Q4_K, Type.Q6_K, Type.Q5_1, Type.BF16)
def test_a_product_is_the_weights_times_the_rounded_activations(kind):
    ops, rng, columns = backend("triton"), np.random.default_rng(0), two_parts(kind)
    loaded, weights = matrix(ops, kind, (21, columns), rng)
    x, rounded = rows_and_their_rounding(rng, 2, columns)
    gains, bias = rng.uniform(0.5, 2, columns), rng.normal(size=21)
    linear = Linear(loaded, on(ops, bias), on(ops, [0.3]))
    actual = ops.project(on(ops, x / gains), Norm(on(ops, gains), 1e-5), [linear]).cpu().numpy() - bias

    factor = 0.3 / np.sqrt(((x / gains) ** 2).mean(1, keepdims=True) + 1e-5)
    exact, sizes = factor * x @ weights.T, factor * np.abs(x) @ np.abs(weights).T
    if BLOCK_SIZES[kind][0] == 1:
        assert (np.abs(actual - exact) < 2**-11 * sizes).all()  # which is float16's rounding
    else:
        assert (np.abs(actual - factor * rounded @ weights.T) < 5e-6 * sizes).all()
        assert (np.abs(actual - exact) < factor * np.abs(x - rounded) @ np.abs(weights).T).all()


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.F16], ids=lambda kind: kind.name)
def test_an_outlier_blurs_only_its_own_group(kind):
    ops, rng = backend("triton"), np.random.default_rng(1)
    loaded, weights = matrix(ops, kind, (16, 256), rng)
    x = rng.normal(size=(2, 256))
    x[:, :32], x[:, 7] = 0, [3000, 1e6]  # The second is past float16's range.
    errors = ops.project(on(ops, x), None, [Linear(loaded)]).cpu().numpy() - x @ weights.T
    assert errors[0].std() < 0.02 * (x[0, 32:] @ weights[:, 32:].T).std()
    assert errors[1].std() < 1e-3 * (x[1] @ weights.T).std()


@types(Type.Q4_K, Type.F16)
def test_a_row_has_the_same_bits_in_every_tile_however_parts_are_shared_out(kind):
    ops, rng, columns = backend("triton"), np.random.default_rng(2), two_parts(kind)
    if kind in (Type.Q4_K, Type.F16):  # Only with three parts does the order of their sum show.
        columns += 1024 if kind == Type.Q4_K else 256
    linear = Linear(matrix(ops, kind, (20, columns), rng)[0], on(ops, rng.normal(size=20)))
    x, norm = on(ops, rng.normal(size=(3, columns))), Norm(on(ops, rng.normal(size=columns)), 1e-5)
    with_processors(ops, 132)
    alone = ops.project(x[2:], norm, [linear])
    for index, tile in enumerate(tiles_for(ops.launch.architecture, [linear.matrix.layout])):
        with_processors(ops, 132 * (index % 2))
        out = ops.launch.empty(3, 20)
        matmul.Operand(ops.launch, x, norm).multiply([linear], [0], out, tile=tile)
        assert torch.equal(out[2:], alone)
    assert not ops.launch.counters.any()


def card_instructions(text, _constraints, arguments, kinds, *_):
    """Runs the kernels' inline assembly under the interpreter, as NVIDIA's PTX manual defines it."""
    values = [argument.data for argument in arguments]
    if text.startswith("prmt"):
        low, high, nibbles = (value.astype(np.int64) & 0xFFFFFFFF for value in values)
        picks = [nibbles >> 4 * place & 15 for place in range(4)]
        picked = [(low | high << 32) >> 8 * (pick & 7) & 0xFF for pick in picks]
        picked = [
            np.where(pick & 8, (byte >> 7) * 0xFF, byte) for pick, byte in zip(picks, picked, strict=True)
        ]
        result = sum(byte << 8 * place for place, byte in enumerate(picked)).astype(np.int32)
    elif text.startswith("ld."):
        word, kind = (ctypes.c_int64, np.int64) if ".b64" in text else (ctypes.c_int32, np.int32)
        result = np.vectorize(lambda address: word.from_address(int(address)).value, [kind])(values[0])
    else:
        result = values[0].astype(np.int32) if values else np.zeros(1, np.int32)
    handle = interpreter.TensorHandle(result, kinds[0].scalar if hasattr(kinds[0], "scalar") else kinds[0])
    return SimpleNamespace(get_result=lambda _: handle)


@only_interpreted
@types(Type.Q4_K, Type.MXFP4, Type.IQ2_XS)
def test_every_card_s_spelling_of_the_arithmetic_gives_the_same_bits(kind, monkeypatch):
    ops, rng = backend("triton"), np.random.default_rng(3)
    linear, x = Linear(matrix(ops, kind, (16, 256), rng)[0]), on(ops, rng.normal(size=(2, 256)))
    x[1] = 1  # for the largest sums
    expected, launch = ops.project(x, None, [linear]), ops.launch
    if not linear.matrix.layout.element:  # A float's bits depend on the card's tile.
        for card in (Architecture("sm_75", 64 << 10, 32), Architecture("gfx1100", 64 << 10, 32)):
            ops.launch = replace(launch, architecture=card)
            assert torch.equal(ops.project(x, None, [linear]), expected)
    ops.launch = launch
    monkeypatch.setattr(matmul, "dialect", lambda *_: "ptx")
    monkeypatch.setattr(interpreter.interpreter_builder, "create_inline_asm", card_instructions)
    assert torch.equal(ops.project(x, None, [linear]), expected)


@types(Type.Q4_K, Type.Q8_0, Type.F32)
def test_a_row_that_is_not_finite_stays_so_and_zeros_give_zeros(kind):
    ops, columns = backend("triton"), max(BLOCK_SIZES[kind][0], 32)
    linear = Linear(matrix(ops, kind, (8, columns), np.random.default_rng(4))[0])
    x = on(ops, np.ones((6, columns)))
    x[1, 5], x[2, 5], x[3], x[4] = np.nan, -np.inf, 0, 1e-42
    for norm in (None, Norm(on(ops, np.ones(columns)), 1e-5)):
        out = ops.project(x, norm, [linear]).cpu()
        assert out.isfinite().sum(1).tolist() == [8, 0, 0, 8, 8, 8]
        assert not out[3].any()
        assert out[4].abs().max() < 1e-30
        assert torch.equal(out[0], out[5])
        assert ops.project(x[:0], norm, [linear]).shape == (0, 8)


def test_two_types_in_one_launch_give_the_bits_of_separate_launches():
    ops, rng, launches = backend("triton"), np.random.default_rng(5), []
    shapes = [(Type.Q8_0, 70), (Type.Q4_K, 5), (Type.Q8_0, 18)]
    linears = [
        Linear(matrix(ops, kind, (rows, 256), rng)[0], on(ops, rng.normal(size=rows)))
        for kind, rows in shapes
    ]
    linears[1] = replace(linears[1], bias=None, scale=on(ops, [0.5]))
    x = on(ops, rng.normal(size=(2, 259)))[:, 3:]  # which is not aligned
    separate = torch.cat([ops.project(x.clone(), None, [linear]) for linear in linears], 1)
    assert torch.equal(ops.project(x, None, linears), separate)

    ops.prepare(LayerRequirements((), None, None, "f32", inputs=linears))
    start = ops.launch.start
    ops.launch = replace(ops.launch, start=lambda launch: (launches.append(launch), start(launch)))
    assert torch.equal(ops.project(x.clone(), None, linears), separate)
    assert len(launches) == 1


def test_a_token_s_experts_give_the_same_bits_however_many_others_chose_them():
    ops, rng = backend("triton"), np.random.default_rng(6)
    # These stacks' matrices start inside panels.
    loaded, (gates, ups) = zip(*(matrix(ops, Type.Q4_0, (3, 40, 32), rng) for _ in range(2)), strict=True)
    biases, scales = rng.normal(size=(2, 3, 40)), rng.uniform(0.5, 2, (2, 3))
    linears = [
        Linear(m, on(ops, b.ravel()), on(ops, s)) for m, b, s in zip(loaded, biases, scales, strict=True)
    ]
    mlp = FeedForward(*linears, Linear(matrix(ops, Type.F16, (3, 32, 40), rng)[0]), Activation.SILU)
    x, norm = rng.normal(size=(35, 32)), Norm(on(ops, np.ones(32)), 1e-5)
    chosen = torch.tensor([[2, 0]] * 34 + [[1, 2]], dtype=torch.int32, device=ops.device)

    def run(rows):
        out = on(ops, x[rows])
        ops.add_experts(out, out, norm, mlp, chosen[rows], on(ops, np.full((len(out), 2), 0.5)))
        return out

    whole = run(slice(None))
    for count in (1, 10):
        assert torch.equal(run(slice(-count, None)), whole[-count:])
    gated = matmul.Operand(ops.launch, on(ops, x[-1:]), norm, ExpertChoice(ops.launch, chosen[-1:], 3)).gate(
        mlp
    )
    both = [
        s[1:, None] * (w[1:] @ normalised(x[-1], 1)) + b[1:]
        for w, b, s in zip((gates, ups), biases, scales, strict=True)
    ]
    assert_close(gated, activated(Activation.SILU, *both), 0.02)


@pytest.mark.parametrize(("tokens", "used", "experts", "size"), [(2, 3, 9, 8), (600, 2, 5, 64), (9, 1, 4, 2)])
def test_every_slot_is_dealt_once_into_a_tile_of_its_expert(tokens, used, experts, size):
    ops, rng = backend("triton"), np.random.default_rng(7)
    chosen = np.array([rng.permutation(experts)[:used] for _ in range(tokens)], np.int32)
    choice = ExpertChoice(ops.launch, torch.from_numpy(chosen).to(ops.device), experts)
    matrices, members = (part.cpu().numpy() for part in choice.tiles(size))
    assert (matrices >= 0).sum() == np.ceil(np.bincount(chosen.ravel()) / size).sum()
    assert len(matrices) <= chosen.size
    listed = [
        (slot, e) for e, slots in zip(matrices, members, strict=True) if e >= 0 for slot in slots if slot >= 0
    ]
    assert sorted(listed) == list(enumerate(chosen.ravel()))
    assert not ops.launch.counters.any()


def test_a_decode_step_of_a_dense_model_takes_six_launches_a_layer():
    gpu, architecture = DryGpu(), synthetic_model.llama((8, *synthetic_model.LLAMA_3_8B[1:]))
    model = synthetic_model.hold(architecture, gpu, 256)
    for rows in (1, 2, 16, 17, 64, 256):
        chunks = [SequenceChunk(length=1, pages=[page]) for page in range(rows)]
        batch, x = to_device_batch(batch_of(chunks), gpu.device), model.embed(np.zeros(rows, np.int64))
        counts = []
        for layers in (1, 8):
            gpu.launches.clear()
            model.run(range(layers), x, batch)
            counts.append(len(gpu.launches))
        assert counts[1] - counts[0] == 7 * 6
        assert gpu.launches.count("multiply") == 8 * 4


def test_shapes_that_do_not_fit_never_reach_the_kernel():
    ops, rng = backend("triton"), np.random.default_rng(8)
    linear, other = (Linear(matrix(ops, Type.Q8_0, (rows, 32), rng)[0]) for rows in (8, 9))
    x, short = on(ops, np.ones((2, 32))), on(ops, np.ones(7))
    for call, message in [
        (lambda: ops.project(x[:, :16], None, [linear]), "matrix does not match"),
        (lambda: ops.project_onto(on(ops, np.ones((2, 9))), x, linear), "matrix does not match"),
        (lambda: ops.project_heads(x[None], linear.matrix), "matrix does not match"),
        (lambda: ops.project(x, Norm(short, 1e-5), [linear]), "norm does not match"),
        (lambda: ops.project(x, None, [replace(linear, bias=short)]), "bias does not match"),
        (lambda: ops.project(x, None, [replace(linear, scale=short)]), "scale does not match"),
        (lambda: ops.project(x.repeat(1, 2)[:, ::2], None, [linear]), "must be contiguous"),
        (
            lambda: ops.gate(x, None, FeedForward(other, linear, linear, Activation.SILU)),
            "gate does not match",
        ),
        (lambda: ops.gate(x, None, FeedForward(None, linear, linear, Activation.SILU)), "needs no gate"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
