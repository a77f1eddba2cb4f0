"""Loads the draft model. Speculation is optional, so a draft model that fails to load fails no shard."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.models.draft_model import pool_pages, state_slots
from layerline.protocol.model_location import ModelLocation
from layerline_shard.backends.interface import Backend
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.weights.fetcher import WeightFetcher

log = logging.getLogger(__name__)


def draft_location(model: ModelLocation) -> ModelLocation | None:
    """Returns the location of `model`'s draft model with the options to load it with, or None."""
    return model.draft and model.draft.model_copy(update={"options": model.options.for_draft()})


class DraftLoader:
    """A draft model whose header has been read, and whose weights can now be loaded."""

    def __init__(self, location: ModelLocation, weights: WeightFetcher) -> None:
        self.location, self.weights = location, weights
        self._architecture = weights.architecture()
        self._layers = range(self._architecture.layers)
        self.tensors = self._architecture.tensors_for(self._layers)

    def load(
        self, backend: Backend[Any], step_lock: AbstractContextManager[Any], vocabulary: int
    ) -> DraftModelProposer | None:
        """Loads every layer and returns the proposer, or None if that fails."""
        with tolerate_draft_failure():
            self.weights.reserve(self.tensors)
            model = ModelRunner(self._architecture, backend, self.weights, step_lock, self.location.options)
            model.resize_pool(pool_pages(self._architecture), state_slots=state_slots(self._architecture))
            model.load(self._layers, self.weights)
            return DraftModelProposer(model, backend, vocabulary)
        return None


@contextmanager
def tolerate_draft_failure(what: str = "the draft model") -> Iterator[None]:
    """Logs and suppresses a failure to fetch or fit a proposer. A cancellation is still raised."""
    try:
        yield
    except (LayerlineError, MemoryError, torch.OutOfMemoryError) as error:
        if isinstance(error, LayerlineError) and error.reason == STALE_ORDER:
            raise
        log.warning("serving without %s until the next plan: %s", what, str(error) or "no memory")
