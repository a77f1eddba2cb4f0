"""Holds the KV pages of a saved state while they are read or written.

They may be moved or preempted like any request's, so every read and write is checked afterwards.
"""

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
    """Holds pages through a parked sequence, which the scheduler admits like any other."""

    def __init__(self, served: ServedModel, sequence: Sequence) -> None:
        self._served, self._engine, self._sequence = served, served.engine, sequence
        self._handle = served.engine.enter(sequence, RequestHandle())

    def close(self) -> None:
        self._handle.close()

    @property
    def _version(self) -> tuple[int, int]:
        """A value that changes whenever the pages may have lost something."""
        return self._engine.num_connections if self._engine.serving else -1, self._sequence.page_generation

    async def _until_resident(self, tokens: int) -> None:
        """Waits until the pages hold that many tokens' KV. It is held, and fails, as a request would."""
        sequence = self._sequence
        while True:
            self._handle.outputs.raise_any_error()
            if (
                self._engine.serving
                and sequence.pages
                and sequence.num_computed_tokens >= tokens
                and not sequence.stale_positions
            ):
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._handle.pin()


class PageExporter(_HeldPages):
    """Reads the KV of some tokens, after computing whatever the client's prefix cache lacks."""

    def __init__(self, served: ServedModel, tokens: list[int], client: str, cache_salt: str) -> None:
        super().__init__(served, _parked(tokens, client, cache_salt))
        self._settled: object = None

    async def computed(self) -> None:
        await self._until_resident(len(self._sequence.tokens) - 1)

    async def read(self, layer: int, positions: range) -> bytes:
        """Returns one layer's KV at the positions, and reads again if the pages changed meanwhile."""
        while True:
            await self.computed()
            before = self._version, list(self._sequence.pages)
            pages = before[1][positions.start // PAGE_TOKENS : pages_for(positions.stop)]
            try:
                if before != self._settled:
                    # A step may still be moving or recomputing the pages.
                    await self._engine.wait_for_steps()
                    self._settled = before
                    continue
                ranks = await self._served.supervisor.read_rows(layer, pages, len(positions))
            except LayerlineError as error:
                unchanged = before == (self._version, self._sequence.pages)
                if unchanged and error.reason not in (SHARD_LOST, STALE_ORDER, UNREACHABLE):
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if before == (self._version, self._sequence.pages):
                self._engine.note_progress()
                if self._served.model.kv_shapes[layer].latent:  # Every rank has all of a latent cache.
                    return ranks[0]
                heads = [np.frombuffer(rows, np.uint8).reshape(len(positions), -1) for rows in ranks]
                return np.concatenate(heads, axis=1).tobytes()


class PageImporter(_HeldPages):
    """Fills pages for the client, or for all if none is named. No request sees them before `publish`."""

    def __init__(self, served: ServedModel, tokens: list[int], client: str, cache_salt: str) -> None:
        sequence = _parked(tokens, client, cache_salt)
        sequence.parked, sequence.uses_prefix_cache, sequence.for_all_clients = "importing", False, not client
        super().__init__(served, sequence)
        self._version_at_begin = self._version

    @property
    def intact(self) -> bool:
        """Whether all that was written since `begin` is still there."""
        return self._version_at_begin == self._version

    async def begin(self) -> None:
        """Waits for pages to write to. Call it again to start over once `intact` is false."""
        await self._until_resident(0)
        # The pages count as computed from now on, so that a move of layers takes them along.
        self._sequence.num_computed_tokens = self._sequence.num_scheduled_tokens = (
            len(self._sequence.tokens) - 1
        )
        self._version_at_begin = self._version

    async def write(self, layer: int, positions: range, data: bytes) -> None:
        if self.intact:
            with contextlib.suppress(LayerlineError):  # The pipeline broke, and `intact` says so.
                await self._engine.import_rows(self._sequence, layer, positions, data)

    def publish(self) -> None:
        """Puts the pages into the prefix cache."""
        self._sequence.uses_prefix_cache = True
        prefix_cache.cache_full_pages(self._engine.scheduler.pages, self._sequence)
        prefix_cache.cache_tail_page(self._engine.scheduler.pages, self._sequence)


def _parked(tokens: list[int], client: str, cache_salt: str) -> Sequence:
    """Returns a sequence that only holds pages. It has an extra token, since the last one has no KV."""
    return Sequence(
        [*tokens, 0],
        len(tokens) + 2,
        Sampling(),
        ignore_eos=False,
        parked="exporting",
        client=client,
        cache_salt=cache_salt,
    )
