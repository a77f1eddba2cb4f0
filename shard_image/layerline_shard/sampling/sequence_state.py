"""Holds what the last stage knows of one sequence between its steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sampling, Seen, SequenceChunk

_BIAS = np.dtype([("token", np.int32), ("value", np.float32)])


class TokenCounts:
    """Counts a sequence's distinct tokens for the penalties. Those that only its prompt has count as 0.

    New tokens are merged only when the counts are read, which on a GPU is seldom.
    """

    def __init__(self, seen: Seen, vocabulary: int) -> None:
        self._tokens, self._counts = np.frombuffer(seen.tokens, "<u4"), np.frombuffer(seen.counts, "<u4")
        if len(self._tokens) != len(self._counts) or self._tokens.max(initial=0) >= vocabulary:
            raise ValueError("a chunk's token counts do not fit the vocabulary")
        self._unmerged: list[int] = []

    def add(self, tokens: Sequence[int]) -> None:
        self._unmerged += tokens

    def read(self, extra: Sequence[int] = ()) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Returns the tokens and their counts, as they would be after `extra`."""
        self._tokens, self._counts = _merged(self._tokens, self._counts, self._unmerged)
        self._unmerged = []
        return _merged(self._tokens, self._counts, extra)


class SequenceState:
    """A sequence's sampling parameters, penalty counts and draft history, from a chunk that has `sampling`.

    Raises ValueError if the chunk names a token outside the vocabulary.
    """

    def __init__(self, chunk: SequenceChunk, vocabulary: int) -> None:
        self.sampling = Sampling()
        self.sampling.CopyFrom(chunk.sampling)  # A view would keep the whole step's memory alive.
        biases = list(self.sampling.logit_bias.items())
        if biases and max(biases)[0] >= vocabulary:
            raise ValueError(f"a chunk biases token {max(biases)[0]}, which is outside the vocabulary")
        self.biases = np.array(biases, _BIAS)
        self.counts = TokenCounts(chunk.seen, vocabulary) if chunk.HasField("seen") else None
        self.history: list[int] | None = None  # the whole sequence, once a draft model has been sent it
        self.scope = b""

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds tokens that the sequence has yielded."""
        if self.counts:
            self.counts.add(tokens)
        if self.history is not None:
            self.history += tokens


def _merged(
    tokens: NDArray[np.uint32], counts: NDArray[np.uint32], added: Sequence[int]
) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Returns new arrays that also count `added`."""
    if not added:
        return tokens, counts
    distinct, times = np.unique(np.array(added, np.uint32), return_counts=True)
    known = np.flatnonzero(np.isin(tokens, distinct))
    matches = np.searchsorted(distinct, tokens[known])
    new_tokens, new_counts = np.delete(distinct, matches), np.delete(times, matches)
    counts = np.concatenate([counts, new_counts.astype(np.uint32)])
    counts[known] += times[matches].astype(np.uint32)
    return np.concatenate([tokens, new_tokens]), counts
