"""Tests that experts streamed to the GPU give the bits of the CPU kernels, which are the judge here."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from layerline.models.expert_streaming import STREAMED_TYPES, streaming_workspace_bytes
from layerline.models.features import Activation
from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.launcher import Architecture
from layerline_shard.backends.cuda.streaming.cpu_ops import CpuOps
from layerline_shard.backends.cuda.streaming.formats import FORMATS, INSTRUCTION_SETS
from layerline_shard.backends.cuda.streaming.streamer import ExpertStreamer
from layerline_shard.backends.interface import FeedForward, Linear
from support.blocks import random_rows
from support.dry_gpu import DryGpu
from support.ops import NATIVE, backend, every_instruction_set
from support.requirements import long
from support.streamed_experts import (
    assert_same_bits,
    hard_rows,
    least_sides,
    on_the_cpu,
    on_the_gpu,
    random_choices,
    random_experts,
)

# These have every type once, as gate, up and down. Short blocks for down keep the interpreter quick.
MIXTURES = [
    "Q4_K Q6_K Q8_0",
    "Q2_K IQ1_M Q4_1",
    "IQ1_S Q5_K MXFP4",
    "IQ3_S Q3_K NVFP4",
    "IQ2_S IQ2_XXS Q5_0",
    "IQ3_XXS IQ4_XS Q2_0",
    "IQ2_XS TQ2_0 Q4_0",
    "TQ1_0 Q1_0 Q5_1",
    "MXFP4 IQ4_NL Q8_0",
]


def streamer(host, **options):
    return ExpertStreamer(backend("triton").launch, host, **options)


def assert_streams_exactly(host, mlps, *batch, **options):
    expected = on_the_cpu(host, mlps, *batch)
    assert (expected.nan_to_num() != 0).any(1).float().mean() > 0.5
    assert_same_bits(on_the_gpu(streamer(host, **options).unchecked(mlps), *batch), expected)


def check_types(name, kinds, seed):
    host, rng = NativeBackend(name), np.random.default_rng(seed)
    width, inner = max(least_sides(kind)[0] for kind in kinds), least_sides(kinds[2])[1]
    mlps = random_experts(host, kinds, 3, width, inner, rng)
    assert_streams_exactly(host, mlps, hard_rows(16, width, rng), *random_choices(16, [0, 2], 2, rng))


def test_the_planner_and_the_triton_kernels_agree_on_what_streams():
    assert set(FORMATS) == STREAMED_TYPES == {Type[name] for names in MIXTURES for name in names.split()}
    assert set(NATIVE) <= set(INSTRUCTION_SETS)


@pytest.mark.parametrize("names", [*MIXTURES[:3], *long(*MIXTURES[3:])])
def test_triton_gives_the_cpus_bits_for_a_mixture_of_types(names):
    index = MIXTURES.index(names)
    check_types(NATIVE[index % len(NATIVE)], [Type[name] for name in names.split()], index)


@pytest.mark.long
@every_instruction_set
@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_triton_gives_the_cpus_bits_for_each_type_and_instruction_set(name, kind):
    check_types(name, [kind, kind, kind if name == NATIVE[0] else Type.Q8_0], int(kind))


@every_instruction_set
@pytest.mark.parametrize(
    ("activation", "limits"), [*((one, (10.0, 3.3)) for one in Activation), (Activation.SITU, (4.1, 0.0))]
)
def test_triton_activations_have_the_cpus_bits(name, activation, limits):
    """Within a layer, rounding the results to 8 bits would hide most errors in the last place."""
    host, launch, rng = NativeBackend(name), backend("triton").launch, np.random.default_rng(0)
    x = torch.tensor(
        rng.standard_normal((96, 64)) * 10 ** rng.uniform(-2, 2.3, (96, 64)), dtype=torch.float32
    )
    x[0], x[1], x[2], x[3] = 0, np.nan, x[2] * 1e-39, x[3] * 1e25
    halves = np.eye(64, dtype=np.float32).view(np.uint8).reshape(2, 32, -1)
    gate, up = (Linear(host.load_matrix(TensorInfo("m", (32, 64), Type.F32, 0), [half])) for half in halves)
    expected = host.gate(x, None, FeedForward(gate, up, up, activation, limits))

    gates, ups = ((half + 0.0).to(launch.device) for half in x.chunk(2, 1))
    CpuOps(launch, INSTRUCTION_SETS[name]).activate(gates, ups, activation, limits)
    assert_same_bits(ups.cpu(), expected)


@every_instruction_set
def test_triton_finds_the_cpus_outliers_at_the_very_limit(name):
    """Of 512 values, the peak is an outlier if it exceeds the others' sum, which depends on their order."""
    host, rng = NativeBackend(name), np.random.default_rng(0)
    mlps = random_experts(host, [Type.Q2_0] * 3, 1, 512, 64, rng, Activation.RELU_SQUARED)
    x = rng.standard_normal((64, 512), np.float32)
    x[:, 0] = np.abs(x[:, 1:].astype(np.float64)).sum(1) * (1 + rng.uniform(-1e-7, 1e-7, 64))
    x = torch.from_numpy(x)
    assert_streams_exactly(host, mlps, x, *random_choices(64, 1, 1, rng))

    streamed = streamer(host).unchecked(mlps)
    outliers = streamed.ops.quantize(x.to(streamed.ops.launch.device), FORMATS[Type.Q2_0].arithmetic).outliers
    assert 8 < outliers.sum() < 56


def test_triton_refines_an_outlier_between_the_products():
    host, rng = NativeBackend(), np.random.default_rng(0)
    mlps = random_experts(host, [Type.Q8_0, Type.Q8_0, Type.Q4_K], 2, 64, 512, rng)
    mlps.gate.bias[7] = mlps.up.bias[7] = 200  # in the first expert only
    assert_streams_exactly(host, mlps, hard_rows(16, 64, rng), *random_choices(16, 2, 2, rng))


def test_triton_keeps_subnormal_scales_and_products():
    host, rng = NativeBackend(), np.random.default_rng(0)
    data = random_rows(Type.MXFP4, 64, 64, rng)
    data[:, ::17] = np.arange(64)[:, None] % 8
    down = Linear(host.load_matrix(TensorInfo("m", (1, 64, 64), Type.MXFP4, 0), [data]))
    mlps = replace(random_experts(host, [Type.MXFP4] * 3, 1, 64, 64, rng, extras=False), down=down)
    batch = hard_rows(32, 64, rng), *random_choices(32, 1, 1, rng)
    magnitudes = on_the_cpu(host, mlps, *batch).abs()
    assert ((magnitudes > 0) & (magnitudes < 1e-38)).any()
    assert_streams_exactly(host, mlps, *batch)


@pytest.mark.parametrize("least_piece_bytes", [1, 1 << 14])
def test_triton_streams_only_the_chosen_experts_in_pieces_and_tiles(least_piece_bytes):
    host, rng = NativeBackend(), np.random.default_rng(0)
    host.use_threads(2)
    mlps = random_experts(host, [Type.MXFP4, Type.Q8_0, Type.Q2_0], 300, 64, 64, rng, Activation.CLAMPED)
    x = torch.cat([hard_rows(129, 64, rng)] * 2, 1)[:, 32:96]  # some columns of wider rows
    chosen, weights = random_choices(129, [1, 2, 3, 7], 3, rng)
    chosen[:, 0], chosen[5, 2] = 4, 299  # These fill two tiles and a place, and just one place.
    assert_streams_exactly(host, mlps, x, chosen, weights, least_piece_bytes=least_piece_bytes)


@pytest.mark.parametrize("expert", [-1, 2])
def test_triton_streams_no_expert_that_does_not_exist(expert):
    host, rng = NativeBackend(), np.random.default_rng(0)
    streamed = streamer(host).unchecked(random_experts(host, [Type.Q8_0] * 3, 2, 64, 64, rng))
    with pytest.raises(ValueError, match="no such expert"):
        on_the_gpu(streamed, torch.ones(1, 64), *random_choices(1, [expert], 1, rng))


def test_triton_checks_each_kind_of_layer_once():
    host, rng, real, launches = NativeBackend(), np.random.default_rng(0), backend("triton").launch, []
    counting = replace(real, start=lambda launch: (launches.append(launch), real.start(launch)))
    loader = ExpertStreamer(counting, host)

    def is_checked(kind, activation):
        launches.clear()
        streamed = loader.load(random_experts(host, [kind] * 3, 5, 64, 64, rng, activation))
        assert (streamed.count, streamed.bytes_per_weight) == (5, 34 / 32 if kind == Type.Q8_0 else 17 / 32)
        return bool(launches)

    kinds = [(Type.Q8_0, Activation.SILU)] * 2 + [(Type.Q8_0, Activation.GELU), (Type.MXFP4, Activation.SILU)]
    assert [is_checked(*kind) for kind in kinds] == [True, False, True, True]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("rounding", "differ from the CPU's"),
        ("floats", "no GPU kernel"),
        ("shape", "no GPU kernel"),
        ("T4", "bytes"),
    ],
)
def test_experts_that_triton_cannot_repeat_stay_on_the_cpu(fault, reason, monkeypatch, caplog):
    host, launch = NativeBackend(), backend("triton").launch
    cpu = INSTRUCTION_SETS[host.instruction_set]
    if fault == "rounding":
        monkeypatch.setitem(INSTRUCTION_SETS, host.instruction_set, cpu._replace(fused=not cpu.fused))
    if fault == "T4":
        launch = replace(launch, architecture=Architecture("sm_75", 64 << 10, 32))
    kind, width = Type.F16 if fault == "floats" else Type.Q8_0, 48 if fault == "shape" else 64
    mlps = random_experts(host, [kind] * 3, 2, 64, 64, np.random.default_rng(0))
    if fault == "shape":
        data = random_rows(kind, 2 * width, 64, np.random.default_rng(0))
        mlps = replace(mlps, down=Linear(host.load_matrix(TensorInfo("m", (2, width, 64), kind, 0), [data])))
    loader = ExpertStreamer(launch, host)
    with caplog.at_level(logging.WARNING):
        assert loader.load(mlps) is None and loader.load(mlps) is None
    assert [reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("names", ["Q2_K Q4_1 Q6_K", "IQ1_M NVFP4 NVFP4", "Q8_0 Q8_0 Q5_1"])
@pytest.mark.parametrize(
    ("rows", "used", "width", "inner"), [(4, 8, 256, 256), (2000, 1, 1024, 256), (2000, 4, 256, 512)]
)
def test_triton_streaming_compiles_nothing_and_fits_the_planners_allowance(
    names, rows, used, width, inner, monkeypatch
):
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.cpu)
    host, gpu, rng, kinds = (
        NativeBackend(),
        DryGpu(),
        np.random.default_rng(0),
        [Type[n] for n in names.split()],
    )
    mlps = random_experts(host, kinds, 8, width, inner, rng, extras=False)
    streamed = ExpertStreamer(gpu.launch, host, 1 << 17).unchecked(mlps)
    for kind in kinds:
        streamed.ops.compile(FORMATS[kind])
    compiled = set(gpu.variants)
    chosen = torch.arange(rows * used, dtype=torch.int32).view(rows, used) % 8
    streamed.run(torch.empty(rows, width), chosen, torch.empty(rows, used))
    assert set(gpu.variants) == compiled
    allowed = streaming_workspace_bytes(streamed.piece_bytes, rows, used, width, inner)
    assert allowed / 3 < gpu.peak_scratch <= allowed
