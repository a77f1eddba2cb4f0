"""Compiles the Triton kernels for each kind of card, and checks their shared memory and their registers."""

import argparse
import re
import sys
from collections import defaultdict
from itertools import product

from targets import TARGETS, add_this_card, architecture_of, compiled, usage_of

from layerline.models.expert_streaming import can_stream
from layerline.models.features import ExpertRouting, KvShape, StateRule, StateShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import SUPPORTED_TYPES
from layerline.protocol.model_location import ModelOptions
from layerline_shard.backends.cuda.streaming.cpu_ops import CpuOps
from layerline_shard.backends.cuda.streaming.formats import FORMATS, INSTRUCTION_SETS
from layerline_shard.backends.cuda.weight_layouts import LAYOUTS
from layerline_shard.backends.interface import Attention, LayerRequirements, Linear
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import IndexerShape
from layerline_shard.backends.state_layout import StateCache
from support.dry_gpu import DryGpu
from support.recurrences import random_recurrence

# The heads of Llama 3, gpt-oss, Phi-3, Gemma, Gemma 4's full layers and DeepSeek.
HEADS = [*(KvShape(8, size, size) for size in (128, 64, 96, 256, 512)), KvShape(1, 576, 512, latent=True)]
# The recurrent layers of Qwen3.5, Kimi Linear and Nemotron.
STATES = [
    StateShape(StateRule.DELTA, 32, 16, 128, 128, 4),
    StateShape(StateRule.CHANNEL_DELTA, 32, 32, 128, 128, 4),
    StateShape(StateRule.MAMBA2, 64, 8, 128, 64, 4),
]
# The sparse layers of DeepSeek V4, GLM-5, Qwen3.8 and MiniMax M3.
SPARSE = [
    (KvShape.of_rows(512), IndexerShape(64, 128, 512)),
    (KvShape(1, 576, 512, latent=True), IndexerShape(32, 128, 2048)),
    (KvShape(2, 256, 256), IndexerShape(4, 128, 512)),
    (KvShape(4, 128, 128), IndexerShape(4, 128, 16, lists=4)),
]
KV_TYPES = ["f16", "q8_0", "f32", "q4_0", "bf16"]


def variants(target):
    """By kernel."""
    gpu = DryGpu(architecture_of(target))
    linears = {
        kind.name: Linear(gpu.load_matrix(TensorInfo("m", (2, 16, 256), kind, 0), []))
        for kind in sorted(SUPPORTED_TYPES, key=lambda kind: kind.name != "Q4_K")
    }
    gpu.prepare(LayerRequirements((), None, None, "f32", inputs=[linears["Q4_K"], linears["Q6_K"]]))
    for kind, wire_type in zip(KV_TYPES, ["f16", "q8_0", "bf16", "f16", "f16"], strict=True):
        for kv in HEADS:
            cache = LayerCache(kv, ModelOptions(key_type=kind, value_type=kind), 1, gpu.device)
            gpu.prepare(LayerRequirements((cache,), Attention(32, kv, 1.0), ExpertRouting(128, 8), wire_type))
    for kv in HEADS:
        gpu.prepare(LayerRequirements((), Attention(32, kv, 1.0), None, "f32"))
    gpu.prepare(LayerRequirements((), None, None, "f32", connected=True))
    recent = LayerCache(KvShape.of_rows(10240, exact=True), ModelOptions(), 1, gpu.device)
    gpu.prepare(LayerRequirements((), None, None, "f32", convolved=(recent,)))
    for shape in STATES:
        cache = StateCache(shape, ModelOptions(), 1, gpu.device)
        gpu.prepare(LayerRequirements((cache,), random_recurrence(gpu, shape), ExpertRouting(512, 10), "f32"))
    for kind, (kv, indexer) in product(KV_TYPES, SPARSE):
        shapes = kv, KvShape.of_rows(indexer.size), KvShape.of_rows(2048, exact=True)
        options = ModelOptions(key_type=kind, value_type=kind)
        caches = tuple(LayerCache(shape, options, 1, gpu.device) for shape in shapes)
        gpu.prepare(LayerRequirements(caches, Attention(64, kv, 1.0), None, "f32", indexers=(indexer,)))
    for panel_format in FORMATS.values() if can_stream(target) else ():
        CpuOps(gpu.launch, INSTRUCTION_SETS["avx512"]).compile(panel_format)
    by_kernel = defaultdict(list)
    for (name, *_), launch in gpu.variants.items():
        by_kernel[name].append(launch)
    return by_kernel


def is_hungriest(launch):
    """Of the two kernels that need much shared memory, the variants that need the most where it is scarce."""
    constants = launch.constants
    if launch.kernel.fn.__name__ == "attend":
        return constants["KEYS"][:2] == ("F32", 576)
    return constants.get("FOR_PREFILL") and constants["LAYOUT"] == LAYOUTS["Q8_0"]


def loads_narrowly(name, launch, kernel):
    """Whether the usual cache is read 2 bytes at a time. A small edit can hide its alignment from Triton."""
    usual = name == "attend" and launch.constants["KEYS"][:2] == ("F16", 128)
    return usual and "ld.global.b16" in kernel.asm.get("ptx", "")


def some_of(launches, count, target):
    """Other ones for each target."""
    first = list(TARGETS).index(target) * (len(launches) // len(TARGETS) | 1)
    return [one for i, one in enumerate(launches) if (i - first) % len(launches) < count or is_hungriest(one)]


def is_sound(name, launch, target):
    """Prints what the variant takes of the card, and any fault."""
    usage = usage_of(kernel := compiled(launch, target))
    # Without tensor cores, a product's operands cannot all stay in registers.
    may_spill = launch.constants.get("FOR_PREFILL") or not architecture_of(target).has_tensor_cores
    faults = ["TOO MUCH"] * (usage.shared_kib > TARGETS[target].shared_kib)
    faults += ["SPILLS"] * bool(usage.spilled_bytes and not may_spill)
    faults += ["NARROW LOADS"] * loads_narrowly(name, launch, kernel)
    sizes = f"{usage.shared_kib:.0f} KiB, {usage.registers} registers, {usage.spilled_bytes} B spilled"
    print(target, name, sizes, *faults, launch.constants, flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--variants", type=int, help="only so many of each kernel, and the hungriest")
    parser.add_argument("--only", default="", help="a pattern to find in a kernel's name and constants")
    parser.add_argument("--this-card", action="store_true", help="in place of those targets")
    options, faults = parser.parse_args(), 0
    for target in [add_this_card()] if options.this_card else options.targets:
        for name, launches in variants(target).items():
            for launch in some_of(launches, options.variants or len(launches), target):
                if re.search(options.only, f"{name} {launch.constants}"):
                    faults += not is_sound(name, launch, target)
    sys.exit(f"{faults} variants have a fault" if faults else 0)


if __name__ == "__main__":
    main()
