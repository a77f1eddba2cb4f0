"""A plan says which shard runs which layers of which bytes. It is stored, so it has a version."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from layerline.protocol.model_location import ModelLocation
from layerline.record import Record

PAGE_TOKENS = 16
MAX_STEP_CHUNKS = 64  # and as many rows of logits, for guesses and scores too
DEFAULT_STEP_TOKENS = 256
MAX_DRAFT_TOKENS = 31  # in one span
TEAM_MARK = "+"
DEVICE_SEPARATOR = "/"
# The standby plans grow with the square of this, and are stored in one ConfigMap.
MAX_SHARDS = 48


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def team_of(ranks: Iterable[str]) -> str:
    """A team's name is made of its ranks' names, and its address of their addresses."""
    return TEAM_MARK.join(ranks)


def ranks_of(team: str) -> tuple[str, ...]:
    return tuple(team.split(TEAM_MARK))


def device_worker_name(first: str, number: int) -> str:
    """Of the process for a further device of a pod, or of a shard that was started by hand."""
    return f"{first}{DEVICE_SEPARATOR}{number}"


def pod_of(shard: str) -> str:
    return shard.partition(DEVICE_SEPARATOR)[0]


class LayerRange(Record):
    """Half-open: `end` is the first layer left out."""

    start: int = Field(ge=0)
    end: int = Field(ge=0)

    @property
    def indices(self) -> range:
        return range(self.start, self.end)

    def __str__(self) -> str:
        return f"{self.start}-{self.end - 1}" if len(self.indices) != 1 else str(self.start)


class Sizing(Record):
    context: int  # the most tokens in one request, prompt and answer together
    pages: int  # in the KV pool, which all requests share
    step_tokens: int


class MemoryEstimate(Record):
    process: int
    weights: int
    kv: int
    workspace: int

    @property
    def total(self) -> int:
        return self.process + self.weights + self.kv + self.workspace


class Assignment(Record):
    """To a shard, or to a team whose ranks each hold a part of these layers."""

    shard: str
    address: str
    threads: int
    layers: LayerRange | None  # None: the shard stands by
    memory: MemoryEstimate | None

    @property
    def span(self) -> LayerRange:
        return self.layers or LayerRange(start=0, end=0)

    @property
    def ranks(self) -> list["Assignment"]:
        """One for each shard."""
        if TEAM_MARK not in self.shard:
            return [self]
        pairs = zip(ranks_of(self.shard), ranks_of(self.address), strict=True)
        return [self.model_copy(update={"shard": name, "address": address}) for name, address in pairs]


def shards_in(assignments: Iterable[Assignment]) -> list[Assignment]:
    return [rank for assignment in assignments for rank in assignment.ranks]


class Plan(Record):
    version: Literal[1] = 1
    model: ModelLocation
    sizing: Sizing
    assignments: tuple[Assignment, ...]  # in the ring's order

    @property
    def stages(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments if assignment.layers]

    def layers_of(self, shard: str) -> LayerRange | None:
        """Of a shard or a team."""
        return next((a.layers for a in self.assignments if shard in (a.shard, *ranks_of(a.shard))), None)

    @property
    def split(self) -> str:
        """The number of layers on each stage, as in `22+5+5`."""
        return "+".join(str(len(a.layers.indices)) for a in self.assignments if a.layers)
