"""The ops of attention and recurrence, as launches of Triton kernels."""

import torch
from torch import Tensor

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda import attention as paged
from layerline_shard.backends.cuda.device_batch import to_device_batch
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.cuda.recurrence import compile_recurrence, recur
from layerline_shard.backends.interface import (
    Attention,
    LayerRequirements,
    Recurrence,
)
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache


class TritonAttentionOps:
    """The part of `TritonBackend` that serves attention and recurrence."""

    device: torch.device
    launch: Launcher

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: LayerCache | None,
        batch: Batch,
        attention: Attention,
    ) -> None:
        paged.rotate_and_store(
            self.launch, qkv, cos_sin, cache, to_device_batch(batch, self.device), attention
        )

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        return paged.attend(self.launch, qkv, cache, to_device_batch(batch, self.device), attention)

    def recur(
        self,
        channels: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: StateCache,
        batch: Batch,
        recurrence: Recurrence,
    ) -> Tensor:
        if (chunks := to_device_batch(batch, self.device).state_chunks) is None:
            raise ValueError("a step lacks the slots of the recurrent state")
        return recur(self.launch, channels, decay, beta, cache, chunks, recurrence)

    def _prepare_attention(self, requirements: LayerRequirements) -> None:
        match next(iter(requirements.caches), None), requirements.attention:
            case LayerCache() | None as cache, Attention() as attention:
                paged.compile_attention(self.launch, cache, attention)
            case StateCache() as states, Recurrence() as recurrence:
                compile_recurrence(self.launch, states, recurrence)
