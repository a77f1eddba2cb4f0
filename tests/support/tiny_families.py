"""Each family as a tiny GGUF, with the logits of its judges: transformers and llama.cpp."""

import atexit
import dataclasses
import functools
import json
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from layerline.convert.conversion import convert
from layerline.protocol.model_location import ModelOptions
from layerline_shard.weights.fetcher import WeightFetcher
from support import ops
from support.checkpoints import NEWER_CASES, TEXT, save_case
from support.family_case import ORIGINAL_CONTEXT, WINDOW
from support.layout_features import FEATURES, changed
from support.llama_cpp_converter import convert_with_llama_cpp
from support.pipelines import coordinating, generate, in_tp_groups, plan_for
from support.requirements import llama_cpp
from support.runtime import all_logits, architecture_of, hold_whole, served_file
from support.tiny import rewrite

BACKENDS = {"native": ops.NATIVE[0], "reference": "cpu"}  # those that keep to float32
EXACT_KV = ModelOptions(key_type="f32", value_type="f32")
CONTEXT = 256
# llama.cpp rounds activations to float16. Leaving a feature out must cost twice what it is allowed.
CLOSE, NEAR, FAR = 1e-4, 0.005, 0.01
# A sum in another order tips some 8-bit activations over, and the differences then grow to their rounding.
ROUNDED = 0.03
# Between them these have every architecture, and every kind of layer. Two ranks divide each but deepseek-v3.
OLDER_FAMILIES = [
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "gemma2",
    "gemma3",
    "phi3",
    "gpt-oss",
    "deepseek-v3",
]
EVERY_FAMILY = [*OLDER_FAMILIES, *NEWER_CASES]


@functools.cache
def tiny_gguf(case):
    """Returns our F16 conversion of a case, which lies in its checkpoint's folder until the process ends."""
    folder = Path(tempfile.mkdtemp(prefix=f"{case}-"))
    atexit.register(shutil.rmtree, folder)
    convert(save_case(folder, case), folder / "model.gguf", "F16", name="tiny")
    return folder / "model.gguf"


@functools.cache
def tiny_model(case):
    """Returns that file, with transformers' logits.

    Where it lacks the family, the reference backend's stand in, which a `long` test holds to llama.cpp's.
    """
    if case in NEWER_CASES and NEWER_CASES[case].transformers_lacks_it:
        return _without_transformers(tiny_gguf(case), llama_cpps_gguf(case))
    return Tiny(tiny_gguf(case), *transformers_logits(tiny_gguf(case).parent))


@functools.cache
def llama_cpps_gguf(case):
    """Returns the same checkpoint as llama.cpp's converter writes it."""
    return by_llama_cpp(case, tiny_gguf(case).parent)


def by_llama_cpp(case, folder):
    """Has llama.cpp's converter write a checkpoint of a case, and returns that file in float32."""
    own, path = NEWER_CASES[case], folder / "theirs.gguf"
    if not own.for_llama_cpp:
        return convert_with_llama_cpp(folder, path, "f32", *own.flags)
    packed = convert_with_llama_cpp(own.for_llama_cpp(folder), folder / "packed.gguf", "f32", *own.flags)
    return rewrite(packed, path)


@functools.cache
def loaded(path, backend_name):
    """Weights that have read the header from a source, and read tensors straight from the file."""
    backend = ops.backend(BACKENDS.get(backend_name, backend_name))
    with served_file(path) as location:
        weights = WeightFetcher(location, backend)
        weights.architecture()
    weights._pieces = lambda parts: (np.fromfile(path, np.uint8, t.size, offset=t.offset).data for t in parts)
    weights.disk_table = functools.partial(rows_in_file, path)
    return weights, backend


def rows_in_file(path, table):
    rows = np.fromfile(path, np.uint8, table.size, offset=table.offset).reshape(table.rows, -1)
    return types.SimpleNamespace(read=rows.__getitem__)


@dataclasses.dataclass
class Tiny:
    path: Path
    tokens: list
    expected: np.ndarray  # from transformers

    def hold(self, backend="native", path=None, options=EXACT_KV, without=()):
        weights, backend = loaded(path or self.path, backend)
        layout = weights.architecture()
        for feature in without:
            layout = changed(layout, *FEATURES[feature])
        return hold_whole(layout, weights, backend, max(CONTEXT, len(self.tokens)), options)

    def logits(self, *arguments, **options):
        return all_logits(self.hold(*arguments, **options), self.tokens, CONTEXT)


def judged(folder, *, by_transformers=True):
    convert(folder, folder / "model.gguf", "F16", name="tiny")
    if not by_transformers:
        return _without_transformers(folder / "model.gguf")
    return Tiny(folder / "model.gguf", *transformers_logits(folder))


def _without_transformers(path, judged_path=None):
    model = Tiny(path, _tokens(path.parent), None)
    return dataclasses.replace(model, expected=model.logits("reference", judged_path))


def _tokens(folder):
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    assert 2 * ORIGINAL_CONTEXT < len(tokens) < CONTEXT and WINDOW < ORIGINAL_CONTEXT
    return tokens


def transformers_logits(folder, tokens=None):
    tokens = tokens or _tokens(folder)
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return tokens, model(input_ids=torch.tensor([tokens])).logits[0].numpy()


def run_llama_cpp(path, tokens, programs=llama_cpp, text=TEXT):
    results = path.with_suffix(".results")
    # llama.cpp runs MiniMax M3's indexer only with flash attention.
    flash = "on" if architecture_of(path).name == "minimax-m3" else "off"
    context = str(max(CONTEXT, len(tokens)))
    options = ["-t", "1", "-c", context, "-fa", flash, "-ctk", "f32", "-ctv", "f32", "-o", results]
    subprocess.run(
        [programs("llama-results"), "-m", path, "-p", text, *options], check=True, capture_output=True
    )
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
    assert found["tokens"].tolist() == tokens
    return np.array(found["logits"]).reshape(len(tokens), -1)  # it writes the shape back to front


def errors(actual, expected):
    """At each position."""
    return np.std(actual - expected, axis=1) / np.std(expected, axis=1)


def usual_error(actual, expected):
    """Rounding may send a token to another expert, so the worst positions say little."""
    return np.median(errors(actual, expected))


async def error_with_two_ranks(shards, model, path):
    """Of a prompt and three decoded tokens, against the unsplit model."""
    layers, prompt = architecture_of(path).layers, model.tokens[:70]
    with served_file(path) as location:
        location, groups = in_tp_groups(location, shards, key_type="f32", value_type="f32")
        async with coordinating(plan_for(location, groups, [0, layers], context=CONTEXT)) as coordinator:
            tokens, logits = zip(*await generate(coordinator, prompt, 4), strict=True)
    unsplit = all_logits(model.hold(path=path), [*prompt, *tokens[:-1]], CONTEXT)[-4:]
    return errors(np.frombuffer(b"".join(logits), np.float32).reshape(4, -1), unsplit)


def quantized(path, target, quantization, programs=llama_cpp):
    subprocess.run(
        [programs("llama-quantize"), path, target, quantization, "1"], check=True, capture_output=True
    )
    return target
