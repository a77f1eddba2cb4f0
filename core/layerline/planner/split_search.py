"""Searches for the cheapest split, by dynamic programming over shards and layers."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Ranges = tuple[range, ...]  # one for each shard; empty where it stands by
Table = NDArray[np.float64]


def cheapest(
    layers: int,
    windows: Sequence[range],
    stages: Iterable[Sequence[Table]],
    hops: Sequence[Table],
    combine: np.ufunc = np.add,
) -> tuple[float, Ranges]:
    """Returns the least first cost of any split, and the split that has it.

    There are several costs, which are compared in turn. The first is infinite for whatever is ruled out.
    `stages` has the costs for each shard, by its first layer and its end, which must lie in its window.
    `hops` has them by sender and receiver, of whom the coordinator is number 0. `combine` accumulates costs
    along the pipeline.
    """
    ends, between = np.arange(layers + 1), np.array(hops)
    empty = ends[:, None] >= ends
    # This is indexed by the cost, the last shard to hold the token, and the number of layers covered so far.
    best = np.zeros((len(hops), len(windows) + 1, len(ends)))
    best[0, 0, 1:] = math.inf
    choices = []
    for number, (window, tables) in enumerate(zip(windows, stages, strict=True), 1):
        cost = np.array(tables)
        cost[0, : window.start] = cost[0, :, window.stop + 1 :] = cost[0, empty] = math.inf
        arrivals = combine(best[:, :number], between[:, :number, number, None])
        senders = _least(arrivals).argmax(axis=0)  # In a tie, the earlier shards do the work.
        totals = combine(arrivals[:, senders, ends, None], cost)
        starts = layers - _least(totals)[::-1].argmax(axis=0)
        best[:, number] = totals[:, starts, ends]
        choices.append((starts, senders))

    returns = combine(best[:, :, -1], between[:, :, 0])
    number = int(_least(returns).argmax())
    total, ranges, end = float(returns[0, number]), [range(0)] * len(windows), layers
    while number:
        starts, senders = choices[number - 1]
        start = int(starts[end])
        ranges[number - 1] = range(start, end)
        number, end = int(senders[start]), start
    return total, tuple(ranges)


def _least(costs: Table) -> NDArray[np.bool_]:
    """Marks the choices, along the second axis, that are the cheapest when the costs are compared in turn."""
    tied: NDArray[np.bool_] = costs[0] == costs[0].min(axis=0)
    for cost in costs[1:]:
        tied &= cost == np.where(tied, cost, math.inf).min(axis=0)
    return tied
