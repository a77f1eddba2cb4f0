"""Decides which links are measured and when, and what is assumed of the others.

Nothing here is saved. Readings count when a plan is next made, and when one is judged under load.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product

from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import StageTiming
from layerline.protocol.links import COORDINATOR, Link, Survey

Links = Mapping[str, Mapping[str, Link]]  # keyed by one end, and then by the other
Ask = Callable[[str | None, Sequence[str]], Awaitable[Survey]]

_NEIGHBOURS = 4
_STALE_SECONDS = 600.0
_SUSPECT_SECONDS = 0.001  # A slower first reading may come from a busy moment, so it is repeated.
# A smaller change is ignored, or a link near one of the planner's thresholds would move layers to and fro.
_DRIFT = 0.25


class Surveyor:
    """Keeps the readings of the links between one replica's shards and its coordinator.

    `ask` is given the address of the shard that is to measure, or None for the coordinator.
    """

    def __init__(self, ask: Ask) -> None:
        self.links: Links = {}
        self._ask = ask
        self._asked_at: dict[tuple[str, str], float] = {}
        self._readings: dict[tuple[str, str], list[Link]] = {}
        self._believed: dict[tuple[str, str], Link] = {}
        self._timings: Mapping[str, StageTiming] = {}
        self._used_at = -math.inf

    def observe(self, timings: Mapping[str, StageTiming], time: float) -> None:
        """Notes whether steps have run. Only then do readings go stale, so no bursts are sent at rest."""
        if timings != self._timings:
            self._timings, self._used_at = timings, time

    def due(self, shards: Sequence[str], time: float) -> dict[str, list[str]]:
        """Returns the links to measure, by origin: all new ones, or else one origin's stale ones."""
        wanted = {name: shards[:index][::-1][:_NEIGHBOURS] for index, name in enumerate(shards)}
        wanted[COORDINATOR] = shards

        def unasked_since(moment: float) -> dict[str, list[str]]:
            return {
                origin: overdue
                for origin, peers in wanted.items()
                if (overdue := [p for p in peers if self._asked_at.get((origin, p), -math.inf) <= moment])
            }

        stale = min(time - _STALE_SECONDS, math.nextafter(self._used_at, -math.inf))
        return unasked_since(-math.inf) or dict([*unasked_since(stale).items()][:1])

    async def measure(
        self, due: Mapping[str, Sequence[str]], addresses: Mapping[str, str], time: float
    ) -> None:
        """Measures the links that are due, and updates `links`.

        `addresses` has every shard that may yet be planned with, and the links of any other are forgotten.
        """

        async def read(origin: str, peers: Sequence[str]) -> None:
            # A peer fails if its release is too old, or if it is lost, which other code will notice.
            with suppress(LayerlineError):
                found = await self._ask(addresses.get(origin), [addresses[peer] for peer in peers])
                for peer in peers:
                    if link := found.links.get(addresses[peer]):
                        self._readings[origin, peer] = [*self._readings.get((origin, peer), ())[-1:], link]

        async def measure_from(origin: str) -> None:
            self._asked_at.update({(origin, peer): time for peer in due[origin]})
            await read(origin, due[origin])
            if suspects := [peer for peer in due[origin] if self._is_suspect((origin, peer))]:
                await read(origin, suspects)

        await asyncio.gather(*map(measure_from, due))
        for pair in [pair for pair in self._asked_at if not {*pair} <= {COORDINATOR, *addresses}]:
            del self._asked_at[pair]
            self._readings.pop(pair, None)
        self._believed = {pair: self._belief(pair) for pair in self._readings}
        self.links = _with_inferred_links(self._believed)

    def _is_suspect(self, pair: tuple[str, str]) -> bool:
        readings = self._readings.get(pair, ())
        return len(readings) == 1 and readings[0].typical_seconds > _SUSPECT_SECONDS

    def _belief(self, pair: tuple[str, str]) -> Link:
        """Returns the reading to plan with. A link has to be slow twice in a row to count as slow."""
        new = min(self._readings[pair], key=lambda link: link.typical_seconds)
        old = self._believed.get(pair, new)
        return old if math.isclose(old.typical_seconds, new.typical_seconds, rel_tol=_DRIFT) else new


def _with_inferred_links(measured: Mapping[tuple[str, str], Link]) -> Links:
    """Returns the measured links, and estimates of those between the other pairs of shards.

    Networks are much like trees, so two shards are as far apart as the worst link of the best chain between
    them.
    """
    links: dict[str, dict[str, Link]] = {end: {} for pair in measured for end in pair}
    joined = {name: {name} for name in links}
    for (one, other), link in sorted(measured.items(), key=lambda entry: entry[1].typical_seconds):
        if one != COORDINATOR and joined[one] is not joined[other]:
            for near, far in product(joined[one], joined[other]):
                links[near][far] = links[far][near] = link
            group = joined[one] | joined[other]
            joined |= dict.fromkeys(group, group)
        links[one][other] = links[other][one] = link
    return links
