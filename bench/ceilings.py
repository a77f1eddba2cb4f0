"""The machine's limits: how fast it reads memory, and how fast it multiplies bytes."""

import argparse
import time
from functools import partial
from statistics import median
from typing import NamedTuple

from layerline_shard.backends import _native

BUFFER_BYTES = 1 << 30  # far more than a processor's caches
ROUNDS = 2_000_000
SECONDS = 0.3


class Ceilings(NamedTuple):
    """The fastest that this machine reads memory and multiplies."""

    gigabytes: float  # read from memory in a second
    gigamacs: float  # 8-bit multiply-adds in a second, on values that stay in registers


def usual_rate(work):
    """The median, in billions a second. `work` returns how much it did."""
    rates, deadline = [], time.perf_counter() + SECONDS
    while len(rates) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        rates.append(work() / (time.perf_counter() - started))
    return median(rates) / 1e9


def measure_ceilings(threads, instruction_set=None):
    name = instruction_set or _native.instruction_sets()[0]
    engine, mapping = _native.Engine(threads), _native.Mapping(BUFFER_BYTES)
    mapping.prefer_huge_pages()
    memory = mapping.array()
    memory.fill(1)  # pages that were never written would all be the same one

    def read(in_streams):
        engine.read_memory(name, memory, in_streams)
        return len(memory)

    # Which way is faster depends on the processor.
    gigabytes = max(usual_rate(partial(read, in_streams)) for in_streams in (False, True))
    return Ceilings(gigabytes, usual_rate(lambda: engine.multiply_in_registers(name, ROUNDS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    print("| Instruction set | Reads, GB/s | 8-bit products, GMAC/s |\n|---|---|---|")
    for name in _native.instruction_sets():
        ceilings = measure_ceilings(threads, name)
        print(f"| {name} | {ceilings.gigabytes:.1f} | {ceilings.gigamacs:.0f} |")


if __name__ == "__main__":
    main()
