"""Holds the pages and the slot of a saved state while they are read or written.

They may be moved or preempted like any request's, so every read and write is checked afterwards.
"""

import asyncio

from layerline.errors import SHARD_LOST, STALE_ORDER, UNREACHABLE, LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_coordinator.engine.request_handle import RequestHandle
from layerline_coordinator.scheduler.parking import CachePart
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.serving.saved_state.file_format import sections_of
from layerline_coordinator.serving.saved_state.tensor_parallel import for_ranks, joined
from layerline_coordinator.serving.served_model import ServedModel

_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.1


def held_positions(served: ServedModel, tokens: int, at_most: int | None = None) -> list[range]:
    """Returns the positions that each section of a file has of so many tokens under the present plan.

    They all stop at the same position, which is no later than `at_most`.
    """
    parking = served.engine.scheduler.parking
    end = min(parking.num_tokens_to_hold(tokens), tokens if at_most is None else at_most)
    groups = (spec and spec.group for _, spec in sections_of(served))
    return [range(parking.first_window_position(end) * (group is CacheGroup.WINDOW), end) for group in groups]


class _HeldPages:
    """Holds pages through a parked sequence, which the scheduler admits like any other."""

    def __init__(self, served: ServedModel, sequence: Sequence) -> None:
        self._served, self._engine, self._sequence = served, served.engine, sequence
        self._parking = served.engine.scheduler.parking
        self._sections = sections_of(served)
        self._handle = served.engine.enter(sequence, RequestHandle())

    def close(self) -> None:
        self._handle.close()

    def _part(self, section: int, positions: range) -> CachePart:
        cache, spec = self._sections[section]
        assert spec
        return CachePart(cache, spec.group, positions)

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
    """Reads the cache of some tokens, after computing whatever the client's prefix cache lacks.

    What it computes stays in that prefix cache, or with `for_all_clients` in that of all clients.
    """

    def __init__(
        self,
        served: ServedModel,
        tokens: list[int],
        client: str,
        cache_salt: str,
        *,
        for_all_clients: bool = False,
    ) -> None:
        sequence = _parked(tokens, client, cache_salt)
        sequence.for_all_clients = for_all_clients
        super().__init__(served, sequence)
        self._settled: object = None

    @property
    def _place(self) -> object:
        """A value that also changes when the pages or the slot get other numbers."""
        return self._version, self._parking.all_pages(self._sequence)

    async def computed(self) -> None:
        await self._until_resident(len(self._sequence.tokens) - 1)

    async def read(self, section: int, positions: range) -> bytes:
        """Returns one block of a section, and reads again if its pages changed meanwhile."""
        cache, group, _ = self._part(section, positions)
        while True:
            await self.computed()
            before, pages = self._place, self._parking.pages_at(self._sequence, group, positions)
            try:
                if before != self._settled:
                    # A step may still be moving or recomputing the pages.
                    await self._engine.wait_for_steps()
                    self._settled = before
                    continue
                ranks = await self._served.supervisor.read_rows(cache, pages, positions)
            except LayerlineError as error:
                if before == self._place and error.reason not in (SHARD_LOST, STALE_ORDER, UNREACHABLE):
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if before == self._place:
                self._engine.note_progress()
                return joined(self._served.model.layers[cache.layer], cache.number, ranks, len(positions))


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
        self._parking.begin_import(self._sequence)
        self._version_at_begin = self._version

    async def write(self, section: int, positions: range, data: bytes) -> None:
        if self.intact:
            model, part = self._served.model, self._part(section, positions)
            data = for_ranks(model.layers[part.cache.layer], part.group, data, model.profile.ranks)
            try:
                await self._engine.import_rows(self._sequence, part, data)
            except LayerlineError:
                if self.intact:  # Otherwise the pipeline broke, and the caller starts over.
                    raise

    def publish(self) -> None:
        """Puts the pages and any state into the prefix cache."""
        self._parking.publish(self._sequence)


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
