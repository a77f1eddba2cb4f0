"""Helpers for testing the backends' ops."""

import numpy as np
import pytest
import torch

from layerline.models.features import Activation
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends import _native
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.reference.backend import ReferenceBackend
from layerline_shard.backends.selection import open_backend
from support import interpreter
from support.blocks import dequantized, random_rows

NATIVE = _native.instruction_sets()
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def backend(name):
    """Returns the backend for `name`, which is "triton", an instruction set, or a device for `reference`."""
    if name == "triton":
        interpreter.hasten()
        return open_backend(torch.device(DEVICES[-1]), "triton")
    return NativeBackend(name) if name in NATIVE else ReferenceBackend(torch.device(name))


every_backend = pytest.mark.parametrize("name", [*NATIVE, *DEVICES, "triton"])
every_instruction_set = pytest.mark.parametrize("name", NATIVE)


def every_backend_and_case(cases, interpreted, long=()):
    """Parametrises over backends and cases.

    Triton's interpreter is slow, so it gets only `interpreted`, and in the long tests those in `long` too.
    """
    pairs = [(name, case) for name in (*NATIVE, *DEVICES) for case in cases]
    pairs += [("triton", case) for case in (cases if "cuda" in DEVICES else interpreted)]
    pairs += [
        pytest.param("triton", case, marks=pytest.mark.long) for case in long if ("triton", case) not in pairs
    ]
    return pytest.mark.parametrize(("name", "case"), pairs)


def matrix(ops, kind, shape, rng):
    """Returns a random matrix or stack as `ops` has loaded it, and its weights as `gguf` reads them."""
    info = TensorInfo("m", shape, kind, 0)
    data = random_rows(kind, info.rows, info.columns, rng)
    loaded = ops.load_matrix(info, np.array_split(data, min(3, info.rows)))
    return loaded, dequantized(data, kind).astype(np.float64).reshape(shape)


def on(ops, values):
    """Returns `values` as float32 on the backend's device."""
    return torch.tensor(values, dtype=torch.float32, device=ops.device)


def normalised(x, weights):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-5) * weights


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def activated(activation, gate, up, limits=(0, 0)):
    if activation == Activation.CLAMPED_SILU:
        gate, up = gate.clip(max=limits[0]), up.clip(-limits[1], limits[1])
    if activation == Activation.SITU:
        up = limits[1] * np.tanh(up / limits[1]) if limits[1] else up
        return limits[0] * np.tanh(gate / limits[0]) * sigmoid(gate) * up
    if activation == Activation.RELU_SQUARED:
        return up.clip(min=0) ** 2
    if activation == Activation.GELU:
        return torch.nn.functional.gelu(torch.from_numpy(gate), approximate="tanh").numpy() * up
    if activation == Activation.CLAMPED:
        gate = gate.clip(max=7)
        return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    return gate * sigmoid(gate) * up


def rounding(ops, share):
    """Returns the error to allow, which is more for Triton because tensor cores keep only float16's bits."""
    return max(share, 3e-3) if ops.name == "triton" else share


def assert_close(actual, expected, share):
    """Checks that no error exceeds `share` of the largest expected magnitude."""
    assert actual.shape == expected.shape
    assert np.abs(actual.cpu().numpy() - expected).max() <= share * np.abs(expected).max()
