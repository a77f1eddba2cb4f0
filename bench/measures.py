"""Rates as a client sees them, in tokens a second, taken in the same way from either side.

A measure takes a server's URL and the number of the turn, which varies the prompt.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from harness import post_completion, prompt_of, settle, usage_of


class Comparison(NamedTuple):
    """One measure's rate on each side, and the ratio between them."""

    ours: float
    theirs: float
    ratio: float  # the median of the rounds' ratios, which a machine's drift harms least


def prefill(tokens):
    """The prompt's tokens over the whole time of a request for one token."""

    def measure(url, turn):
        started = time.perf_counter()
        usage = usage_of(url, prompt_of(tokens, turn), 1)
        return _checked(usage, 1)["prompt_tokens"] / (time.perf_counter() - started)

    return measure


def decode(clients, tokens):
    """All the answers' tokens over the whole time. A prompt is one token, so it costs one decode step."""

    def measure(url, turn):
        def ask(client):
            return _checked(usage_of(url, prompt_of(1, turn + client), tokens), tokens)

        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, range(clients)))
        return clients * tokens / (time.perf_counter() - started)

    return measure


def decode_after(prompt_tokens, tokens):
    """The rate from a stream's first token to its last. The prompt is not timed, so it may be cached."""

    def measure(url, _):
        options = {"stream": True, "stream_options": {"include_usage": True}, "cache_prompt": True}
        with post_completion(url, prompt_of(prompt_tokens), tokens, **options) as lines:
            events = [(time.perf_counter(), line) for line in lines if line.startswith(b"data: {")]
        (first, _), (last, ending) = events[0], events[-1]
        _checked(json.loads(ending.removeprefix(b"data: "))["usage"], tokens, may_be_cached=True)
        return (tokens - 1) / (last - first)

    return measure


def alternate(measure, urls, rounds):
    """Returns what each server gave in each round. Who goes first changes with every round."""
    results = []
    for turn in range(rounds):
        result = {}
        for url in urls[:: -1 if turn % 2 else 1]:
            settle()
            result[url] = measure(url, turn)
        results.append([result[url] for url in urls])
    return results


def compare(pairs):
    ours, theirs = zip(*pairs, strict=True)
    return Comparison(median(ours), median(theirs), median(our / their for our, their in pairs))


def _checked(usage, tokens, *, may_be_cached=False):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    if usage["completion_tokens"] != tokens or (cached and not may_be_cached):
        sys.exit(f"a server did not do all the work that was being timed: {usage}")
    return usage
