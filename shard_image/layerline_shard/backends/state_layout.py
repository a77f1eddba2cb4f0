"""The memory of one recurrent layer's slots, which `StateShape` lays out alike for every backend."""

import torch

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import StateShape
from layerline.protocol.model_location import ModelOptions
from layerline_shard.backends._native import Mapping
from layerline_shard.backends.numa import interleave


class StateCache:
    """One layer's recurrent state, as a tensor of bytes with a row for each slot."""

    group = CacheGroup.STATE

    def __init__(self, shape: StateShape, options: ModelOptions, slots: int, device: torch.device) -> None:
        self.shape = shape
        size = (slots, shape.slot_bytes)
        # The memory is mapped, so that a slot occupies none before its first use or after it is freed.
        self._mapping = Mapping(slots * shape.slot_bytes) if device.type == "cpu" else None
        if self._mapping:
            if options.numa == "interleave":
                interleave(self._mapping)
            self.tensor = torch.from_numpy(self._mapping.array()).view(size)
        else:
            self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
        state, history = self.tensor.view(torch.float32).tensor_split([shape.state_values], dim=1)
        self.state = state.unflatten(1, (shape.heads, shape.key_size, shape.value_size))
        self.history = history.unflatten(1, (shape.history_rows, shape.row_width))

    def free_pages(self, slots: range) -> None:
        """Returns the memory of `slots` to the system. On a GPU it does nothing."""
        if self._mapping:
            self._mapping.discard(slots.start * self.shape.slot_bytes, slots.stop * self.shape.slot_bytes)
