"""`layerline serve` against llama-server on one GPU, over HTTP, with a random model of Llama-3-8B's shape."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from harness import LAYERLINE, http_server, prompt_of
from measures import decode, prefill
from random_weights import LAYER_GAIN, RandomModel
from sides import NO_SPECULATION
from support import synthetic_model
from support.tiny import TOKENS, write_tiny_model


class Race(NamedTuple):
    """The model's shape, the load, and each side's flags for the device."""

    sizes: tuple[int, ...]
    clients: int
    tokens: int  # that each client asks for
    prompt: int
    rounds: int
    our_flags: tuple
    peer_flags: tuple


REAL = Race(
    synthetic_model.LLAMA_3_8B, 64, 192, 2048, 3, ("--device", "cuda:0"), ("-ngl", 999, "-sm", "none")
)
REHEARSAL = Race((2, 512, 256, 256, 2, 1, 512), 3, 4, 48, 1, ("--threads", 1), ("-t", 1))
H100_TARGETS = (340, 7000, 20000)


def write_model(path, sizes):
    """Writes random weights in Q4_K_M's types. A prompt takes a token for each byte."""
    header = synthetic_model.llama_header(sizes)
    model = RandomModel(path, "llama", write_tiny_model(path.with_name("vocabulary.gguf")), sizes[-1])
    for key, value in header.metadata.items():
        if key.startswith("llama."):
            (model.writer.add_float32 if isinstance(value, float) else model.writer.add_uint32)(key, value)
    for name, info in header.tensors.items():
        name = name.removesuffix(".weight")
        if info.type == Type.F32:
            model.norm(name, info.columns)
        elif name == "output":  # It picks only words, since llama-server fails on bytes that are not UTF-8.
            model.matrix(name, info.type, *info.shape, zero_rows=len(TOKENS))
        else:
            gain = info.columns**0.5 if name == "token_embd" else LAYER_GAIN
            model.matrix(name, info.type, *info.shape, gain=gain)
    model.write()
    return path


def rates_of(command, race):
    """Returns the median rate of each measure, after a round that warms the server up."""
    words = race.prompt * 100 // len(prompt_of(100))
    measures = decode(1, race.tokens), decode(race.clients, race.tokens), prefill(words)
    with http_server(*command) as url:
        rounds = [[measure(url, turn) for turn in range(1 + race.rounds)][1:] for measure in measures]
    return list(map(median, rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", nargs="?", help="built for the card; without it, only layerline runs")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU")
    options = parser.parse_args()
    race, peer = REHEARSAL if options.rehearse else REAL, options.llama_server
    if peer and not shutil.which(peer):
        parser.error(f"{peer} is not a program")
    pool = max(race.clients * (race.tokens + 64), 2 * race.prompt)
    names = "1 client", f"{race.clients} clients", "prefill"

    # The sides take turns on the card, since a small one has no room for both.
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model.gguf"), race.sizes)
        limits = ["--cache-tokens", pool, "--max-total-tokens", 2 * race.prompt, "--no-prefix-cache"]
        ours = rates_of([*LAYERLINE, "serve", model, *limits, *NO_SPECULATION, *race.our_flags], race)
        for row in zip(names, ours, H100_TARGETS, strict=True):
            print("layerline, {}: {:,.0f} tokens a second; the target on an H100 is {:,}".format(*row))
        sys.stdout.flush()
        if not peer:
            print("No llama-server was given, so there was no race.")
            return
        # Its clients share one pool as ours do, or the long prompt would not fit one client's part.
        limits = ["-np", race.clients, "-c", pool, "-kvu", "-fa", "on", "-cram", 0, "-ub", race.prompt]
        theirs = rates_of([peer, "-m", model, *limits, *race.peer_flags], race)
    for name, our, their in zip(names, ours, theirs, strict=True):
        print(
            f"llama-server, {name}: {their:,.0f} tokens a second; layerline has {our / their:.2f} times that"
        )


if __name__ == "__main__":
    main()
