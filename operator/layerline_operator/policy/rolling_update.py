"""Which replicas to add, change and retire next. No I/O and no clock."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from layerline_operator.state.records import Slot


@dataclass(frozen=True)
class Course:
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


def next_slots(slots: Mapping[int, Slot], serving: Collection[int], course: Course) -> dict[int, Slot]:
    moves = _Moves(dict(slots), serving, course)
    moves.retire_surplus()
    moves.redirect_those_under_way()
    moves.add()
    moves.change_in_place()
    return moves.slots


@dataclass
class _Moves:
    slots: dict[int, Slot]
    serving: Collection[int]
    course: Course

    @property
    def staying(self) -> list[int]:
        """The least useful first."""
        return sorted((index for index, slot in self.slots.items() if not slot.retiring), key=self._use)

    @property
    def new(self) -> list[int]:
        return [index for index in self.staying if self.slots[index].blueprint == self.course.blueprint]

    @property
    def old(self) -> list[int]:
        return [index for index in self.staying if self.slots[index].blueprint != self.course.blueprint]

    def retire_surplus(self) -> None:
        course = self.course
        while len(self.new) > course.replicas:
            self._retire(self.new[0])
        while len(self.staying) > course.replicas + min(course.max_surge, len(self.new)):
            # A rollout that is held keeps one replica of each kind, or else an old one.
            last = [kind[0] for kind in (self.new, self.old) if course.held and len(kind) == 1]
            self._retire(([index for index in self.staying if index not in last] or last)[0])
        while self.old and not course.held and len(self.old) + self._available(self.new) > course.replicas:
            self._retire(self.old[0])

    def redirect_those_under_way(self) -> None:
        """They count as unavailable already, so a further edit or a rollback need not wait for them."""
        for index in self.old:
            slot = self.slots[index]
            if not slot.arrived and self._may_convert():
                self._assign(index, self.course.blueprint)
            elif not (slot.arrived or self.course.frozen):
                self._assign(index, self.course.baseline)

    def add(self) -> None:
        course = self.course
        while len(self.staying) < course.replicas:
            self._create(course.baseline if course.held else course.blueprint)
        # Those that drain still have their pods, so they count against the surge.
        while (
            self.old and len(self.new) < course.quota and len(self.slots) < course.replicas + course.max_surge
        ):
            self._create(course.blueprint)

    def change_in_place(self) -> None:
        course = self.course
        for index in self.old:
            changing = sum(self.slots[new].opened and not self.slots[new].arrived for new in self.new)
            left = self._available(set(self.staying) - {index})
            affordable = not self._available([index]) or left >= course.replicas - course.max_unavailable
            if self._may_convert() and changing < course.max_unavailable and affordable:
                self._assign(index, course.blueprint)

    def _may_convert(self) -> bool:
        return len(self.new) < self.course.quota and (len(self.old) > 1 or not self.course.canary)

    def _available(self, indices: Iterable[int]) -> int:
        return sum(self.slots[index].arrived and index in self.serving for index in indices)

    def _use(self, index: int) -> tuple[bool, bool, bool, int]:
        slot, course = self.slots[index], self.course
        wanted = slot.blueprint in (course.blueprint, course.baseline)
        return slot.opened and index in self.serving, slot.arrived, wanted, -index

    def _assign(self, index: int, blueprint: str) -> None:
        slot = self.slots[index]
        interrupted = index in self.serving or (slot.interrupted and not slot.arrived)
        self.slots[index] = Slot(blueprint=blueprint, opened=slot.opened, interrupted=interrupted)

    def _create(self, blueprint: str) -> None:
        self.slots[next(index for index in count() if index not in self.slots)] = Slot(blueprint=blueprint)

    def _retire(self, index: int) -> None:
        self.slots[index] = self.slots[index].model_copy(update={"retiring": True})
