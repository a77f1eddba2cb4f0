"""Holds pages for a saved state. They may move or be taken like any request's, so all work is checked."""

import asyncio
import contextlib

import numpy as np

from layerline.errors import SHARD_LOST, STALE_ORDER, UNREACHABLE, LayerlineError
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_coordinator.engine.request_handle import RequestHandle
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.serving.served_model import ServedModel

_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.1


class _HeldPages:
    def __init__(self, served: ServedModel, sequence: Sequence) -> None:
        self._served, self._engine, self._sequence = served, served.engine, sequence
        self._ticket = served.engine.enter(sequence, RequestHandle())

    def close(self) -> None:
        self._ticket.close()

    @property
    def _mark(self) -> tuple[int, int]:
        """Changes when the pages may have lost something."""
        return self._engine.num_connections if self._engine.serving else -1, self._sequence.page_generation

    async def _until_resident(self, tokens: int) -> None:
        """Waits as a request does, and fails as one does."""
        sequence = self._sequence
        while True:
            self._ticket.outputs.raise_any_error()
            if (
                self._engine.serving
                and sequence.pages
                and sequence.num_computed_tokens >= tokens
                and not sequence.stale_positions
            ):
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._ticket.pin()


class PageExporter(_HeldPages):
    """Computes whatever part of the tokens the client's prefix cache lacks, as its request would."""

    def __init__(self, served: ServedModel, tokens: list[int], client: str, cache_salt: str) -> None:
        super().__init__(served, _parked(tokens, client, cache_salt))
        self._settled: object = None

    async def computed(self) -> None:
        await self._until_resident(len(self._sequence.tokens) - 1)

    async def read(self, layer: int, positions: range) -> bytes:
        while True:
            await self.computed()
            before = self._mark, list(self._sequence.pages)
            pages = before[1][positions.start // PAGE_TOKENS : pages_for(positions.stop)]
            try:
                if before != self._settled:
                    await self._engine.wait_for_steps()  # a step may still be moving or rebuilding them
                    self._settled = before
                    continue
                ranks = await self._served.supervisor.read_rows(layer, pages, len(positions))
            except LayerlineError as error:
                unchanged = before == (self._mark, self._sequence.pages)
                if unchanged and error.reason not in (SHARD_LOST, STALE_ORDER, UNREACHABLE):
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if before == (self._mark, self._sequence.pages):
                self._engine.note_progress()
                if self._served.model.kv_shapes[layer].latent:  # every rank has all of it
                    return ranks[0]
                heads = [np.frombuffer(rows, np.uint8).reshape(len(positions), -1) for rows in ranks]
                return np.concatenate(heads, axis=1).tobytes()


class PageImporter(_HeldPages):
    """Fills pages for the client, or for all if none is named. No request sees them before `publish`."""

    def __init__(self, served: ServedModel, tokens: list[int], client: str, cache_salt: str) -> None:
        sequence = _parked(tokens, client, cache_salt)
        sequence.parked, sequence.uses_prefix_cache, sequence.for_all_clients = "importing", False, not client
        super().__init__(served, sequence)
        self._began = self._mark

    @property
    def intact(self) -> bool:
        """Whether all that was written since `begin` is still there."""
        return self._began == self._mark

    async def begin(self) -> None:
        await self._until_resident(0)
        # From now on, so that a move of layers takes these pages along.
        self._sequence.num_computed_tokens = self._sequence.num_scheduled_tokens = (
            len(self._sequence.tokens) - 1
        )
        self._began = self._mark

    async def write(self, layer: int, positions: range, data: bytes) -> None:
        if self.intact:
            with contextlib.suppress(LayerlineError):  # the ring broke, and `intact` says so
                await self._engine.import_rows(self._sequence, layer, positions, data)

    def publish(self) -> None:
        self._sequence.uses_prefix_cache = True
        prefix_cache.cache_full_pages(self._engine.scheduler.pages, self._sequence)
        prefix_cache.cache_tail_page(self._engine.scheduler.pages, self._sequence)


def _parked(tokens: list[int], client: str, cache_salt: str) -> Sequence:
    """The last token of a sequence has no KV yet, so one is added that is never run."""
    return Sequence(
        [*tokens, 0],
        len(tokens) + 2,
        Sampling(),
        ignore_eos=False,
        parked="exporting",
        client=client,
        cache_salt=cache_salt,
    )
