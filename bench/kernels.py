"""The speed of each tensor type, each KV type and sparse attention. Run it on an idle machine."""

import argparse
import time
from itertools import repeat
from typing import get_args

import numpy as np
import torch

from ceilings import measure_ceilings
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import SUPPORTED_TYPES, loaded_bytes
from layerline.protocol.model_location import KvType, ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends import _native
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.interface import Attention, Linear, Norm
from layerline_shard.backends.kv_layout import LayerCache
from sparse_attention import print_sparse_attention

SIDE = 2048
LARGE_BYTES = 256 << 20  # more than a processor's caches
SMALL_BATCHES = (4, 8, 16)
PREFILL_TOKENS = 128
CONTEXT = 4096
ATTENTION = Attention(32, KvShape(8, 128, 128), 128**-0.5)


def best_seconds(call, *arguments):
    times = []
    while len(times) < 5 or sum(times) < 0.15:
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return min(times)


def product_seconds(ops, info, batches):
    # As a scale of any type, 0x3C is neither subnormal nor infinite.
    rows = repeat(np.full((SIDE, info.row_bytes), 0x3C, np.uint8), info.rows // SIDE)
    linears, norm = [Linear(ops.load_matrix(info, rows))], Norm(torch.ones(SIDE), 1e-5)
    return [best_seconds(ops.project, torch.randn(tokens, SIDE), norm, linears) for tokens in batches]


def print_products(ops, threads, kinds):
    ceilings = measure_ceilings(threads, ops.instruction_set)
    print(f"At most {ceilings.gigabytes:.1f} GB/s and {ceilings.gigamacs:.0f} GMAC/s\n")
    batches = [f"{tokens} tokens, times as long" for tokens in SMALL_BATCHES]
    print("| Type | 1 token, GB/s |", " | ".join(batches), f"| {PREFILL_TOKENS} tokens, GMAC/s |")
    print("|---" * (3 + len(batches)) + "|")
    for kind in kinds:
        small = TensorInfo("small", (SIDE, SIDE), kind, 0)
        large = TensorInfo("large", (LARGE_BYTES // small.size * SIDE, SIDE), kind, 0)
        alone, *together = product_seconds(ops, large, (1, *SMALL_BATCHES))
        [prefill] = product_seconds(ops, small, [PREFILL_TOKENS])
        gigabytes, gigamacs = loaded_bytes(large) / alone / 1e9, PREFILL_TOKENS * SIDE**2 / prefill / 1e9
        cells = [
            f"{gigabytes:.1f} ({gigabytes / ceilings.gigabytes:.0%})",
            *(f"{seconds / alone:.2f}" for seconds in together),
            f"{gigamacs:.0f} ({gigamacs / ceilings.gigamacs:.0%})",
        ]
        print(f"| {kind.name} |", " | ".join(cells), "|", flush=True)


def attention_seconds(ops, kind):
    """Times the last token of the context, and its last prefill chunk."""
    pages = range(pages_for(CONTEXT))
    cache = LayerCache(ATTENTION.kv, ModelOptions(key_type=kind, value_type=kind), len(pages), ops.device)
    qkv = torch.randn(CONTEXT, (ATTENTION.heads + 2 * ATTENTION.kv.heads) * ATTENTION.kv.key_size)

    def last(tokens):
        return batch_of([SequenceChunk(position=CONTEXT - tokens, length=tokens, pages=pages)])

    ops.rotate_and_store(qkv, torch.zeros(CONTEXT, 0), cache, last(CONTEXT), ATTENTION)
    return [best_seconds(ops.attend, qkv[-n:], cache, last(n), ATTENTION) for n in (1, PREFILL_TOKENS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--instruction-set", choices=_native.instruction_sets(), help="the best by default")
    kinds = {kind.name: kind for kind in SUPPORTED_TYPES}
    parser.add_argument("--types", nargs="*", choices=kinds, default=kinds, help="all by default")
    arguments = parser.parse_args()
    ops = NativeBackend(arguments.instruction_set)
    ops.use_threads(arguments.threads)

    print_products(ops, arguments.threads, [kinds[name] for name in arguments.types])
    print(f"\n| KV type | 1 token, ms | {PREFILL_TOKENS} tokens, ms |\n|---|---|---|")
    for kind in get_args(KvType):
        print(
            f"| {kind} |", *(f"{1e3 * seconds:.1f} |" for seconds in attention_seconds(ops, kind)), flush=True
        )
    print_sparse_attention(ops, best_seconds, PREFILL_TOKENS)


if __name__ == "__main__":
    main()
