"""Decides which replicas to add, update and retire next, within `maxSurge` and `maxUnavailable`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from layerline_operator.state.records import ReplicaState


@dataclass(frozen=True)
class RolloutStrategy:
    """Where a resource's replicas are to go at present, and how many may go at once."""

    target: str  # This is the id of the replica template that the replicas are to be updated to.
    baseline: str  # This is the id of the template for replicas that may not be updated yet.
    replicas: int
    max_unavailable: int = 1
    max_surge: int = 0
    canary: bool = False  # Only one replica may be updated.
    frozen: bool = False  # No more replicas may be updated, and those that have begun stand still.

    @property
    def held(self) -> bool:
        """Whether the rollout must stop short of updating every replica."""
        return self.canary or self.frozen

    @property
    def quota(self) -> int:
        """How many replicas may be given the target template."""
        if self.frozen:
            return 0
        return int(self.replicas > 0 and self.replicas + self.max_surge > 1) if self.canary else self.replicas


def next_replica_states(
    states: Mapping[int, ReplicaState], serving: Collection[int], strategy: RolloutStrategy
) -> dict[int, ReplicaState]:
    """Returns the states after every step that the strategy now allows. `serving` are replicas' indices."""
    rolling_update = _RollingUpdate(dict(states), serving, strategy)
    rolling_update.retire_surplus()
    rolling_update.redirect_those_under_way()
    rolling_update.add()
    rolling_update.update_in_place()
    return rolling_update.states


@dataclass
class _RollingUpdate:
    """The steps of `next_replica_states`, each of which changes `states` in place.

    A replica is new if it has been given the target template, and otherwise old.
    """

    states: dict[int, ReplicaState]
    serving: Collection[int]
    strategy: RolloutStrategy

    @property
    def staying(self) -> list[int]:
        """The replicas that are not retiring, with the least useful first."""
        return sorted(
            (index for index, state in self.states.items() if not state.retiring), key=self._usefulness
        )

    @property
    def new(self) -> list[int]:
        return [index for index in self.staying if self.states[index].blueprint == self.strategy.target]

    @property
    def old(self) -> list[int]:
        return [index for index in self.staying if self.states[index].blueprint != self.strategy.target]

    def retire_surplus(self) -> None:
        """Retires the replicas beyond the wanted number and the surge, and old ones that new ones replace."""
        strategy = self.strategy
        while len(self.new) > strategy.replicas:
            self._retire(self.new[0])
        while len(self.staying) > strategy.replicas + min(strategy.max_surge, len(self.new)):
            # A rollout that is held keeps one replica of each kind, or else an old one.
            last = [kind[0] for kind in (self.new, self.old) if strategy.held and len(kind) == 1]
            self._retire(([index for index in self.staying if index not in last] or last)[0])
        while (
            self.old
            and not strategy.held
            and len(self.old) + self._num_available(self.new) > strategy.replicas
        ):
            self._retire(self.old[0])

    def redirect_those_under_way(self) -> None:
        """Redirects the old replicas that have not finished their last update.

        They count as unavailable already, so a further edit or a rollback need not wait for them.
        """
        for index in self.old:
            state = self.states[index]
            if not state.arrived and self._may_update_another():
                self._assign(index, self.strategy.target)
            elif not (state.arrived or self.strategy.frozen):
                self._assign(index, self.strategy.baseline)

    def add(self) -> None:
        """Adds replicas up to the wanted number, and then new ones up to the surge."""
        strategy = self.strategy
        while len(self.staying) < strategy.replicas:
            self._create(strategy.baseline if strategy.held else strategy.target)
        # Retiring replicas still have their pods, so they count against the surge.
        while (
            self.old
            and len(self.new) < strategy.quota
            and len(self.states) < strategy.replicas + strategy.max_surge
        ):
            self._create(strategy.target)

    def update_in_place(self) -> None:
        """Gives old replicas the target template, as far as `max_unavailable` allows."""
        strategy = self.strategy
        for index in self.old:
            num_updating = sum(self.states[new].opened and not self.states[new].arrived for new in self.new)
            num_left = self._num_available(set(self.staying) - {index})
            affordable = (
                not self._num_available([index]) or num_left >= strategy.replicas - strategy.max_unavailable
            )
            if self._may_update_another() and num_updating < strategy.max_unavailable and affordable:
                self._assign(index, strategy.target)

    def _may_update_another(self) -> bool:
        return len(self.new) < self.strategy.quota and (len(self.old) > 1 or not self.strategy.canary)

    def _num_available(self, indices: Iterable[int]) -> int:
        return sum(self.states[index].arrived and index in self.serving for index in indices)

    def _usefulness(self, index: int) -> tuple[bool, bool, bool, int]:
        state, strategy = self.states[index], self.strategy
        wanted = state.blueprint in (strategy.target, strategy.baseline)
        return state.opened and index in self.serving, state.arrived, wanted, -index

    def _assign(self, index: int, template_id: str) -> None:
        state = self.states[index]
        interrupted = index in self.serving or (state.interrupted and not state.arrived)
        self.states[index] = ReplicaState(blueprint=template_id, opened=state.opened, interrupted=interrupted)

    def _create(self, template_id: str) -> None:
        self.states[next(index for index in count() if index not in self.states)] = ReplicaState(
            blueprint=template_id
        )

    def _retire(self, index: int) -> None:
        self.states[index] = self.states[index].model_copy(update={"retiring": True})
