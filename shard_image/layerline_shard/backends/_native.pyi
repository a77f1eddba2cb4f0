"""The C++ extension, which shard_image/native/cpu/bindings defines.

The `native` backend runs its kernels. The other backends and the KV pool use its memory mappings, its sampler
and its count of written slots.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Norm: TypeAlias = tuple[Array, float] | None
Linear: TypeAlias = tuple[Matrix, Array | None, Array | None]
Activation: TypeAlias = tuple[int, float, float]
Cache: TypeAlias = tuple[Array, int, int, int, int, bool, bool, int]
Selection: TypeAlias = tuple[Array, int, bool] | None
States: TypeAlias = tuple[Array, int, int, int, int, int, int]
Batch: TypeAlias = tuple[Array, Array, Array | None, Array | None, Array | None]

PAGE_TOKENS: int
MAX_PENDING_TOKENS: int

def instruction_sets() -> list[str]: ...
def matrix_bytes(type: int, rows: int, columns: int, /) -> int: ...
def codebook_words(type: int, /) -> bytes: ...
def fill_pages(filled: Array, batch: tuple[Array, Array], window: int = 0) -> None: ...
def sample(
    logits: Array, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, position: int, /
) -> int: ...
def return_large_allocations() -> None: ...

class Mapping:
    """Memory from `mmap`, which returns to the system as soon as it is freed."""

    def __init__(self, size: int, descriptor: int = -1) -> None: ...
    def array(self) -> NDArray[np.uint8]: ...
    def split_off(self, size: int, /) -> Mapping: ...
    def lock(self) -> None: ...
    def prefer_huge_pages(self) -> None: ...
    def interleave(self) -> None: ...
    def discard(self, start: int, end: int, /) -> None: ...

class Matrix:
    """A weight matrix, repacked into `memory` for one instruction set."""

    def __init__(self, instruction_set: str, type: int, rows: int, columns: int, memory: Array) -> None: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    def fill(self, first_row: int, rows: Array, /) -> None: ...

class Exchange:
    """Exchanges rows between the ranks of a tensor-parallel group, over connected sockets."""

    def __init__(self, rank: int, ranks: int, /) -> None: ...
    def connect(self, sockets: Sequence[int], /) -> None: ...
    def connect_through(
        self, sockets: Sequence[int], move: Callable[[int, bool, memoryview], int], /
    ) -> None: ...

class Op:
    """A kernel with checked arguments, which an `Engine` runs."""

class Ops:
    """Makes the ops of one instruction set. Each method checks its arguments and runs nothing."""

    def __init__(self, instruction_set: str, /) -> None: ...
    def embed(self, table: Matrix, tokens: Array | None, scale: float, out: Array) -> Op: ...
    def project(self, x: Array, norm: Norm, linears: Sequence[Linear], out: Array, add: bool) -> Op: ...
    def project_heads(self, x: Array, stack: Matrix, heads: int, out: Array) -> Op: ...
    def gate(
        self, x: Array, norm: Norm, gate: Linear | None, up: Linear, activation: Activation, out: Array
    ) -> Op: ...
    def route(
        self,
        logits: Array,
        bias: Array | None,
        scoring: int,
        normalize: bool,
        scale: float,
        groups: int,
        groups_used: int,
        group_best: int,
        chosen: Array,
        weights: Array,
    ) -> Op: ...
    def route_by_token(
        self,
        logits: Array,
        table: Array,
        scoring: int,
        normalize: bool,
        scale: float,
        chosen: Array,
        weights: Array,
    ) -> Op: ...
    def add_experts(
        self,
        x: Array,
        norm: Norm,
        gate: Linear | None,
        up: Linear,
        down: Linear,
        activation: Activation,
        chosen: Array,
        weights: Array,
        out: Array,
    ) -> Op: ...
    def add_normalised(self, x: Array, norm: Norm, out: Array) -> Op: ...
    def soft_cap(self, x: Array, cap: float) -> Op: ...
    def rope_cos_sin(self, frequencies: Array, magnitude: float, out: Array, ratio: int = 1) -> Op: ...
    def query_scales(self, period: int, slope: float, out: Array) -> Op: ...
    def rotate_and_store(
        self,
        qkv: Array,
        heads: int,
        size: int,
        cache: Cache | None,
        cos_sin: Array | None,
        first: int,
        halves: bool,
        query_norm: Norm,
        key_norm: Norm,
    ) -> Op: ...
    def attend(
        self,
        qkv: Array,
        heads: int,
        cache: Cache,
        scale: float,
        window: int,
        cap: float,
        sinks: Array | None,
        out: Array,
    ) -> Op: ...
    def rotate(self, x: Array, cos_sin: Array, halves: bool, inverse: bool) -> Op: ...
    def layer_norm(self, x: Array, norm: Norm, bias: Array) -> Op: ...
    def store_rows(self, rows: Array, cache: Cache) -> Op: ...
    def pool(
        self, cache: Cache, ratio: int, gated: bool, bias: Array | None, overlap: bool, out: Array
    ) -> Op: ...
    def add_convolution(self, x: Array, cache: Cache, taps: Array, dilation: int) -> Op: ...
    def select(
        self,
        queries: Array,
        weights: Array | None,
        cache: Cache,
        rectified: bool,
        block: int,
        pinned: int,
        within: Selection,
        out: Array,
    ) -> Op: ...
    def attend_sparse(
        self,
        qkv: Array,
        heads: int,
        cache: Cache,
        scale: float,
        window: int,
        cap: float,
        sinks: Array | None,
        selection: Selection,
        recent: Cache | None,
        out: Array,
    ) -> Op: ...
    def recur(
        self,
        channels: Array,
        decay: Array,
        beta: Array | None,
        cache: States,
        conv: Array,
        conv_bias: Array | None,
        decay_bias: Array,
        decay_rate: Array,
        skip: Array | None,
        epsilon: float,
        tiled: bool,
        decay_floor: float,
        out: Array,
    ) -> Op: ...
    def copy(self, source: Array, target: Array) -> Op: ...
    def normalize(self, x: Array, norm: Norm, out: Array) -> Op: ...
    def multiply(self, x: Array, factors: Array, gating: int) -> Op: ...
    def add(self, x: Array, addend: Array) -> Op: ...
    def mixing_weights(
        self,
        logits: Array,
        streams: int,
        scales: Array,
        bias: Array,
        iterations: int,
        epsilon: float,
        out: Array,
    ) -> Op: ...
    def score_streams(self, streams: Array, query: Norm, out: Array) -> Op: ...
    def gate_streams(self, streams: Array, keys: Array, norm: Norm, out: Array) -> Op: ...
    def sum_streams(self, streams: Array, weights: Array, out: Array) -> Op: ...
    def update_streams(self, streams: Array, output: Array, shares: Array, mixing: Array | None) -> Op: ...
    def encode(self, x: Array, type: int, out: Array) -> Op: ...
    def decode(self, data: Array, type: int, out: Array) -> Op: ...
    def clear(self, x: Array) -> Op: ...
    def add_up(self, exchange: Exchange, share: Array, room: Array, norm: Norm, out: Array) -> Op: ...
    def gather(self, exchange: Exchange, own: Array, out: Array) -> Op: ...

class Program:
    """The recorded ops of a pass, which an `Engine` replays for any batch that fits."""

    def __init__(self, inputs: Array, body: Sequence[Op], x: Array, ending: Sequence[Op]) -> None: ...

class Engine:
    """The thread pool and scratch memory that run ops, for one caller at a time."""

    def __init__(self, threads: int, /) -> None: ...
    def use_threads(self, threads: int, /) -> None: ...
    def run(self, op: Op, batch: Batch | None) -> None: ...
    def read_memory(self, instruction_set: str, memory: Array, in_streams: bool, /) -> int: ...
    def multiply_in_registers(self, instruction_set: str, rounds: int, /) -> int: ...
    def replay(self, program: Program, inputs: bytes, batch: Batch, /) -> tuple[float, list[int]]: ...
