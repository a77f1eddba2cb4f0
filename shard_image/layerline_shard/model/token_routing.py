"""Prepares a file's table of each token's experts for the `route_by_token` op."""

from collections import Counter
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from layerline.models.metadata_reader import invalid


def routing_table(entries: NDArray[np.int32], experts: int, name: str) -> NDArray[np.int16]:
    """Returns [token, 2, used]: a token's experts, which all differ, and how often the file lists each.

    The kernels take an expert only once for a token. So one that the file repeats counts as many times over,
    and others, which count for nothing, take the spare places.
    """
    if len(wrong := entries[(entries < 0) | (entries >= experts)]):
        raise invalid(f"tensor {name} routes a token to expert {wrong[0]}, and there are only {experts}")
    table = np.stack([entries, np.ones_like(entries)], axis=1, dtype=np.int16, casting="same_kind")
    for token in np.flatnonzero((np.diff(np.sort(entries)) == 0).any(axis=1)):
        counts = Counter(entries[token].tolist())
        spare = (expert for expert in range(experts) if expert not in counts)
        own = [*counts, *islice(spare, entries.shape[1] - len(counts))]
        table[token] = own, [counts[expert] for expert in own]
    return table
