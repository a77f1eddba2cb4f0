"""What speculation and the prefix cache save, beside natively built llama.cpp."""

import argparse
import contextlib
import sys
from functools import partial
from pathlib import Path
from statistics import median

from measures import alternate
from second_turn import second_turn
from sides import NO_SPECULATION, best_peer_flags, our_server, peer_server
from tasks import EDITS, PROSE, chat, said

ANSWER_TOKENS = 128
PEER_LOOKUP = [
    "--spec-type",
    "ngram-simple",
    "--spec-ngram-simple-size-n",
    3,
    "--spec-ngram-simple-size-m",
    15,
]


def speculation(urls, name, questions, rounds):
    def measure(url, turn):
        return chat(url, [said(questions[turn % len(questions)])], ANSWER_TOKENS)

    turns = [
        dict(zip(urls, replies, strict=True)) for replies in alternate(measure, [*urls.values()], rounds)
    ]
    print(f"\n{name:24} tokens/s   x layerline plain   x llama.cpp plain   each round")
    for side in urls:
        ours, theirs = (
            median(turn[side].rate / turn[plain].rate for turn in turns)
            for plain in ("layerline plain", "llama.cpp plain")
        )
        rates = [turn[side].rate for turn in turns]
        each = " ".join(f"{rate:.1f}" for rate in rates)
        print(f"{side:24} {median(rates):8.1f} {ours:19.3f} {theirs:19.2f}   {each}", flush=True)
        if side.startswith("layerline") and any(t[side].text != t["layerline plain"].text for t in turns):
            sys.exit(f"{side} changed an answer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--draft", type=Path, help="a draft model, for both sides")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, programs, draft = options.model, options.programs, options.draft
    peer = partial(peer_server, programs, model, *best_peer_flags("one", "decode"))
    servers = {
        "layerline plain": our_server(model, *NO_SPECULATION),
        "llama.cpp plain": peer(),
        "layerline lookup": our_server(model),
        "llama.cpp lookup": peer(*PEER_LOOKUP),
    }
    if draft:
        servers["layerline draft"] = our_server(model, "--draft-model", draft, "--no-lookup")
        servers["layerline both"] = our_server(model, "--draft-model", draft)
        servers["llama.cpp draft"] = peer("--spec-type", "draft-simple", "-md", draft)
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(server) for name, server in servers.items()}
        speculation(urls, "Editing", EDITS, options.rounds)
        speculation(urls, "Prose", PROSE, options.rounds)
        second_turn(urls["layerline lookup"], options.rounds)


if __name__ == "__main__":
    main()
