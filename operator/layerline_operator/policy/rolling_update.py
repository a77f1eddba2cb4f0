"""Which replicas to add, change and retire next. No I/O and no clock."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from layerline_operator.state.records import ReplicaState


@dataclass(frozen=True)
class RolloutStrategy:
    blueprint: str  # where the replicas are to go
    baseline: str  # what those run that may not go there yet
    replicas: int
    max_unavailable: int = 1
    max_surge: int = 0
    canary: bool = False  # only one may go
    frozen: bool = False  # no more may go, and those on their way stand still

    @property
    def held(self) -> bool:
        return self.canary or self.frozen

    @property
    def quota(self) -> int:
        """How many replicas may be sent to the blueprint."""
        if self.frozen:
            return 0
        return int(self.replicas > 0 and self.replicas + self.max_surge > 1) if self.canary else self.replicas


def next_replica_states(
    slots: Mapping[int, ReplicaState], serving: Collection[int], strategy: RolloutStrategy
) -> dict[int, ReplicaState]:
    moves = _Moves(dict(slots), serving, strategy)
    moves.retire_surplus()
    moves.redirect_those_under_way()
    moves.add()
    moves.change_in_place()
    return moves.slots


@dataclass
class _Moves:
    slots: dict[int, ReplicaState]
    serving: Collection[int]
    strategy: RolloutStrategy

    @property
    def staying(self) -> list[int]:
        """The least useful first."""
        return sorted((index for index, slot in self.slots.items() if not slot.retiring), key=self._use)

    @property
    def new(self) -> list[int]:
        return [index for index in self.staying if self.slots[index].blueprint == self.strategy.blueprint]

    @property
    def old(self) -> list[int]:
        return [index for index in self.staying if self.slots[index].blueprint != self.strategy.blueprint]

    def retire_surplus(self) -> None:
        strategy = self.strategy
        while len(self.new) > strategy.replicas:
            self._retire(self.new[0])
        while len(self.staying) > strategy.replicas + min(strategy.max_surge, len(self.new)):
            # A rollout that is held keeps one replica of each kind, or else an old one.
            last = [kind[0] for kind in (self.new, self.old) if strategy.held and len(kind) == 1]
            self._retire(([index for index in self.staying if index not in last] or last)[0])
        while (
            self.old and not strategy.held and len(self.old) + self._available(self.new) > strategy.replicas
        ):
            self._retire(self.old[0])

    def redirect_those_under_way(self) -> None:
        """They count as unavailable already, so a further edit or a rollback need not wait for them."""
        for index in self.old:
            slot = self.slots[index]
            if not slot.arrived and self._may_convert():
                self._assign(index, self.strategy.blueprint)
            elif not (slot.arrived or self.strategy.frozen):
                self._assign(index, self.strategy.baseline)

    def add(self) -> None:
        strategy = self.strategy
        while len(self.staying) < strategy.replicas:
            self._create(strategy.baseline if strategy.held else strategy.blueprint)
        # Those that drain still have their pods, so they count against the surge.
        while (
            self.old
            and len(self.new) < strategy.quota
            and len(self.slots) < strategy.replicas + strategy.max_surge
        ):
            self._create(strategy.blueprint)

    def change_in_place(self) -> None:
        strategy = self.strategy
        for index in self.old:
            changing = sum(self.slots[new].opened and not self.slots[new].arrived for new in self.new)
            left = self._available(set(self.staying) - {index})
            affordable = not self._available([index]) or left >= strategy.replicas - strategy.max_unavailable
            if self._may_convert() and changing < strategy.max_unavailable and affordable:
                self._assign(index, strategy.blueprint)

    def _may_convert(self) -> bool:
        return len(self.new) < self.strategy.quota and (len(self.old) > 1 or not self.strategy.canary)

    def _available(self, indices: Iterable[int]) -> int:
        return sum(self.slots[index].arrived and index in self.serving for index in indices)

    def _use(self, index: int) -> tuple[bool, bool, bool, int]:
        slot, strategy = self.slots[index], self.strategy
        wanted = slot.blueprint in (strategy.blueprint, strategy.baseline)
        return slot.opened and index in self.serving, slot.arrived, wanted, -index

    def _assign(self, index: int, blueprint: str) -> None:
        slot = self.slots[index]
        interrupted = index in self.serving or (slot.interrupted and not slot.arrived)
        self.slots[index] = ReplicaState(blueprint=blueprint, opened=slot.opened, interrupted=interrupted)

    def _create(self, blueprint: str) -> None:
        self.slots[next(index for index in count() if index not in self.slots)] = ReplicaState(
            blueprint=blueprint
        )

    def _retire(self, index: int) -> None:
        self.slots[index] = self.slots[index].model_copy(update={"retiring": True})
