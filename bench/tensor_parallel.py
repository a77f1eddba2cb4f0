"""Two one-core shards as a tensor-parallel group, beside the same two as a pipeline."""

import argparse
import contextlib
from pathlib import Path

from measures import alternate, compare, decode, prefill
from sides import NO_SPECULATION, our_server, our_shards

MEASURES = {
    "decode, 1 client": decode(1, 48),
    "decode, 8 clients": decode(8, 24),
    "prefill, 256": prefill(256),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        urls = []
        for degree in (2, 1):
            addresses = stack.enter_context(our_shards(2))
            flags = ["--tensor-parallel", degree, *NO_SPECULATION]
            urls.append(stack.enter_context(our_server(options.model, *flags, addresses=addresses)))
        print("tokens a second        ranks   pipeline   ratio   each round")
        for name, measure in MEASURES.items():
            pairs = alternate(measure, urls, options.rounds)
            ranks, pipeline, ratio = compare(pairs)
            each = " ".join(f"{ours / theirs:.2f}" for ours, theirs in pairs)
            print(f"{name:20} {ranks:7.1f} {pipeline:10.1f} {ratio:7.2f}   {each}", flush=True)


if __name__ == "__main__":
    main()
