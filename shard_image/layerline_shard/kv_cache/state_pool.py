"""The pool of the recurrent layers, which keep a sequence's state in a slot."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheId
from layerline.protocol.proto.layerline_pb2 import KvRows
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_device, to_host
from layerline_shard.backends.state_layout import StateCache
from layerline_shard.kv_cache.group_pool import GroupPool

_RECORD = np.dtype([("position", "<u4"), ("pending", "<u4")])


class StatePool(GroupPool[StateCache]):
    """Holds slots. A slot's record says how many tokens its state covers, and how many more are pending."""

    def __init__(
        self, allocators: Mapping[CacheId, Callable[[int], StateCache]], device: torch.device
    ) -> None:
        super().__init__(allocators, _RECORD, device)

    def mark_written(self, layers: range, batch: Batch) -> None:
        """Records what `batch` will leave in its slots.

        Raises ValueError, having changed nothing, if a chunk's source is not at the position that it claims.
        That also stops a chunk that has updated its slot in place from running twice.
        """
        if not len(records := self._records_in(layers)):
            return
        if batch.states is None:
            raise ValueError("a step lacks the slots of the recurrent state")
        self._check_slots(batch.states[:, :2].tolist())
        sources, targets, applied, pending = batch.states.T
        lengths, positions = batch.chunks[:, 1], batch.chunks[:, 2]
        held = records[:, sources]
        fits = (held["position"] == positions - applied) & (held["pending"] >= applied)
        if not (fits | (positions == 0)).all():
            raise ValueError("a chunk does not start where the recurrent state in its slot ends")
        records["position"][:, targets] = positions + lengths - pending
        records["pending"][:, targets] = pending

    def read_rows(self, cache: CacheId, entries: Sequence[int], positions: range) -> bytes:
        """Returns one slot's state and the convolution's history. Raises `Unavailable` if it has moved on."""
        (slot,), tokens = entries, positions.stop
        if self._records_of(cache)[slot]["position"] != tokens:
            raise LayerlineError("Unavailable", f"the slot does not hold the state after {tokens} tokens")
        with self._beside_steps():
            return to_host(torch.cat([part.flatten() for part in self._saved_parts(cache, slot)])).tobytes()

    def write_rows(self, rows: KvRows, rank: int) -> None:
        cache, (slot,) = CacheId(rows.layer, rows.cache), rows.pages
        parts = self._saved_parts(cache, slot)
        sizes = [part.numel() for part in parts]
        own = np.frombuffer(rows.data, np.float32).reshape(-1, sum(sizes))[rank].copy()
        # The history's other columns are not saved. They belong to tokens that the state already covers.
        self.caches[cache].history[slot] = 0
        for part, values in zip(parts, to_device(own, self._device).split(sizes), strict=True):
            part.copy_(values.view(part.shape))
        self._records_of(cache)[slot] = rows.tokens, 0

    def _saved_parts(self, cache: CacheId, slot: int) -> tuple[Tensor, Tensor]:
        held = self.caches[cache]
        return held.state[slot], held.history[slot, : held.shape.conv_width - 1, : held.shape.conv_channels]

    def _check_slots(self, pairs: list[list[int]]) -> None:
        """Checks each chunk's source and target. The chunks of a step run in no particular order."""
        if any(not (-1 <= source < self.size and 0 <= target < self.size) for source, target in pairs):
            raise ValueError("a slot is outside the pool")
        written = {target for _, target in pairs}
        if len(written) < len(pairs) or any(
            source != target and source in written for source, target in pairs
        ):
            raise ValueError("a chunk writes a slot that another chunk of the step uses")
