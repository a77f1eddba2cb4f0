"""The memory of the sequence slots that a step's kernels read: page tables, and the tokens sampled last."""

import numpy as np
import torch
from torch import Tensor

from layerline_shard.backends.device_copies import to_device


class SlotTables:
    """A page table of `width` entries for each slot, in each of `groups` cache groups.

    A GPU has a copy. Its passes enter the pages that their rows write, so only other changes need `mark`.
    """

    def __init__(self, groups: int, slots: int, width: int, device: torch.device) -> None:
        self.pages = np.zeros((groups, slots, width), np.int32)
        self.flat = list(self.pages.reshape(groups, -1))
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        self._copy: Tensor | None = None
        self._changed: dict[int, range] = {}  # the entries of each slot that the copy lacks

    def mark(self, slot: int, entries: range) -> None:
        """Notes that `entries`, which reach the end of the slot's tables, have changed."""
        self._changed[slot] = range(min(entries.start, self._changed.get(slot, entries).start), entries.stop)

    def on_device(self) -> Tensor:
        """Queues the marked changes, and returns the copy, which is flat and always at the same address."""
        device = self.last_tokens.device
        if self._copy is None:
            self._copy = torch.zeros(self.pages.size, dtype=torch.int32, device=device)
        while self._changed:
            slot, entries = self._changed.popitem()
            changed = np.s_[slot, entries.start : entries.stop]
            for ours, theirs in zip(self.pages, self._copy.view(self.pages.shape), strict=True):
                to_device(ours[changed], device, into=theirs[changed])
        return self._copy
