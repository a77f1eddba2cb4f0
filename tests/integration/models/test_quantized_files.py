"""Every block type as `llama-quantize` writes it, against the same program's own dequantisation."""

import subprocess

import numpy as np
import pytest

from layerline.models.ggml_types import TensorType
from layerline.models.tensor_types import SUPPORTED_TYPES, loaded_bytes
from layerline_shard.backends.interface import Linear
from support.checkpoints import TEXT, save_case
from support.llama_cpp_converter import convert_with_llama_cpp
from support.ops import assert_close, backend, every_backend, on
from support.requirements import new_llama_cpp
from support.runtime import header_of

# Only the newer llama.cpp has all the types, and building it takes minutes.
pytestmark = pytest.mark.long
KINDS = [kind for kind in SUPPORTED_TYPES if kind.name not in ("F32", "F16", "BF16")]
ROLES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
NAMES = {kind: f"blk.{i // len(ROLES)}.{ROLES[i % len(ROLES)]}.weight" for i, kind in enumerate(KINDS)}


def run(program, *arguments):
    done = subprocess.run(
        [new_llama_cpp(program), *arguments], capture_output=True, text=True, errors="replace"
    )
    assert not done.returncode, done.stderr[-2000:]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Returns a file with a tensor of each type, and its float32 copy."""
    folder, layers = tmp_path_factory.mktemp("types"), -(-len(KINDS) // len(ROLES))
    save_case(folder, "smollm3", hidden_size=512, intermediate_size=256, num_hidden_layers=layers)
    floats, importance = convert_with_llama_cpp(folder, folder / "floats.gguf"), folder / "importance.gguf"
    (folder / "text").write_text(4 * TEXT)
    run("llama-imatrix", "-m", floats, "-f", folder / "text", "-o", importance, "-c", "64", "-t", "1")
    mixed, decoded = folder / "mixed.gguf", folder / "decoded.gguf"
    choices = [word for kind, name in NAMES.items() for word in ("--tensor-type", f"{name}={kind.name}")]
    run("llama-quantize", "--imatrix", importance, *choices, floats, mixed, "Q8_0", "1")
    run("llama-quantize", "--allow-requantize", mixed, decoded, "F32", "1")
    return mixed, decoded


def stored(path, name):
    info = header_of(path).tensors[name]
    return info, np.fromfile(path, np.uint8, info.size, offset=info.offset).reshape(info.rows, -1)


@every_backend
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_type_agrees_with_llama_cpps_dequantisation(files, name, kind):
    ops, ((info, rows), (floats, decoded)) = backend(name), (stored(path, NAMES[kind]) for path in files)
    assert (info.type, floats.type) == (kind, TensorType.F32)
    assert loaded_bytes(info) <= 1.1 * info.size
    loaded, expected = ops.load_matrix(info, [rows]), decoded.view(np.float32)
    assert expected.std() > 0.01
    # The compiler may fuse llama.cpp's multiplication and subtraction, which rounds once less.
    assert_close(ops.embed(loaded, np.arange(info.rows)), expected, 2e-7)
    x = np.random.default_rng(0).normal(size=(3, info.columns))
    for some in (x, x[:1]):
        assert_close(ops.project(on(ops, some), None, [Linear(loaded)]), some @ expected.T, 0.02)
