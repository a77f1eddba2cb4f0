"""Defines the plan, which says which shards run which layers of which model.

Plans are stored, so they have a version. `plan_versions` translates the earlier one.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from layerline.protocol.model_location import ModelLocation
from layerline.record import Record

PAGE_TOKENS = 16
DEFAULT_STEP_ROWS = 64  # Pods of earlier releases take no more.
MAX_STEP_ROWS = 256
MAX_STEP_ACTIVATION_BYTES = 1 << 29  # half of the largest message, which also has pages and grammars' masks
DEFAULT_STEP_TOKENS = 256
MAX_DRAFT_TOKENS = 31  # in one chunk
MAX_PENDING_TOKENS = 7  # the draft tokens in one chunk, for a model with recurrent state
RANK_SEPARATOR = "+"  # in the name that users see for a tensor-parallel group
DEVICE_SEPARATOR = "/"
# The standby plans grow with the square of this, and are stored in one ConfigMap.
MAX_SHARDS = 48


def pages_for(tokens: int) -> int:
    """Returns the number of KV pages that hold so many tokens."""
    return -(-tokens // PAGE_TOKENS)


def sequence_slots_for(step_rows: int) -> int:
    """Returns how many sequence slots a shard keeps. Sequences beyond them send everything in each chunk."""
    return max(MAX_STEP_ROWS, 2 * step_rows)


def display_name(ranks: Iterable[str]) -> str:
    """Returns what messages call a stage, as in `a+b` for a tensor-parallel group. It is never parsed."""
    return RANK_SEPARATOR.join(ranks)


def device_worker_name(first: str, number: int) -> str:
    """Returns the name of the process for a further device of the shard called `first`, as in `a/1`."""
    return f"{first}{DEVICE_SEPARATOR}{number}"


def pod_of(shard: str) -> str:
    """Returns the name of the pod that a shard or a device worker runs in."""
    return shard.partition(DEVICE_SEPARATOR)[0]


class LayerRange(Record):
    """A half-open range of layers, in which `end` is the first layer that is left out."""

    start: int = Field(ge=0)
    end: int = Field(ge=0)

    @property
    def indices(self) -> range:
        return range(self.start, self.end)

    def __str__(self) -> str:
        return f"{self.start}-{self.end - 1}" if len(self.indices) != 1 else str(self.start)


class Sizing(Record):
    """The numbers of tokens that a plan has memory for."""

    context: int  # the most tokens in one request, prompt and output together
    pages: int  # in the KV pool, which all requests share
    step_tokens: int  # the most tokens in one step
    # A step has at most so many chunks, and so many rows of logits, with those for draft tokens and scores.
    step_rows: int = DEFAULT_STEP_ROWS
    # Sliding-window layers have a pool of so many pages. With 0, they use the page numbers of `pages`.
    window_pages: int = 0
    state_slots: int = 0  # each holds a sequence's recurrent state, or a checkpoint of it
    mtp: bool = False  # whether the last stage has the model's MTP head, with its KV for each of `pages`

    @property
    def sequence_slots(self) -> int:
        return sequence_slots_for(self.step_rows)

    def within(self, other: "Sizing") -> Self:
        """Returns this sizing with no pool or step larger than in `other`, as both plans have in a move."""
        pages = min(self.pages, other.pages)
        return self.model_copy(
            update={
                "pages": pages,
                "step_tokens": min(self.step_tokens, other.step_tokens),
                "step_rows": min(self.step_rows, other.step_rows),
                "window_pages": min(self.window_pages, other.window_pages or pages, pages),
                "state_slots": min(self.state_slots, other.state_slots),
                "mtp": self.mtp and other.mtp,
            }
        )


class MemoryEstimate(Record):
    """The most bytes that a shard is expected to take under a plan, by what it takes them for."""

    process: int
    weights: int
    kv: int
    workspace: int
    host: int = 0  # for routed experts in a GPU's host memory, which are no part of `total`

    @property
    def total(self) -> int:
        return self.process + self.weights + self.kv + self.workspace


class ShardRef(Record):
    """The name of one shard, and the address at which it listens."""

    name: str
    address: str


class Assignment(Record):
    """A range of layers, given to one shard or to a tensor-parallel group whose ranks each hold a part."""

    ranks: tuple[ShardRef, ...] = Field(min_length=1)  # in the order of their ranks
    threads: int
    layers: LayerRange | None  # None if the shard stands by
    memory: MemoryEstimate | None  # for each rank
    host_experts: tuple[int, ...] = ()  # those of the layers whose routed experts are in host memory, sorted
    host_threads: int = 0  # the CPU threads that multiply them

    @classmethod
    def idle(cls, shard: ShardRef) -> Self:
        """Returns the assignment of a shard that stands by."""
        return cls(ranks=(shard,), threads=1, layers=None, memory=None)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the ranks, which identify a stage from one plan to the next."""
        return tuple(rank.name for rank in self.ranks)

    @property
    def leader(self) -> ShardRef:
        """Rank 0, which takes steps from the previous stage and passes them on to the next."""
        return self.ranks[0]

    @property
    def display_name(self) -> str:
        return display_name(self.names)

    @property
    def layer_range(self) -> LayerRange:
        """The same as `layers`, but an empty range for a shard that stands by."""
        return self.layers or LayerRange(start=0, end=0)


def shards_in(assignments: Iterable[Assignment]) -> list[ShardRef]:
    """Returns every rank of every assignment, in order."""
    return [rank for assignment in assignments for rank in assignment.ranks]


class Plan(Record):
    """Says which shards run which layers of a model, and how large the context and the KV pool are."""

    version: Literal[2] = 2
    model: ModelLocation
    sizing: Sizing
    assignments: tuple[Assignment, ...]  # in the pipeline's order

    @property
    def stages(self) -> list[Assignment]:
        """The assignments that have layers."""
        return [assignment for assignment in self.assignments if assignment.layers]

    @property
    def has_host_experts(self) -> bool:
        return any(assignment.host_experts for assignment in self.assignments)

    @property
    def needs_device_plans(self) -> bool:
        """Whether a coordinator or a shard of an earlier release would misread the plan."""
        return self.has_host_experts or self.sizing.step_rows > DEFAULT_STEP_ROWS

    def layers_of(self, shard: str) -> LayerRange | None:
        """Returns the layers that a shard runs, alone or as a rank of a group."""
        return next((a.layers for a in self.assignments for rank in a.ranks if rank.name == shard), None)

    def num_layers_of(self, shard: str) -> int:
        return len(layers.indices) if (layers := self.layers_of(shard)) else 0

    def layers_of_stage(self, names: tuple[str, ...]) -> LayerRange | None:
        """Returns the layers of the stage that has exactly these ranks, in this order."""
        return next((a.layers for a in self.assignments if a.names == names), None)

    @property
    def split(self) -> str:
        """The number of layers on each stage, as in `22+5+5`."""
        return "+".join(str(len(a.layers.indices)) for a in self.assignments if a.layers)
