"""Remembers each shard's failures, and sets aside one that keeps failing."""

from collections.abc import Collection, Mapping

from layerline.protocol.shard_state import ShardState

_MEMORY_SECONDS = 900.0
_TOLERATED_FAILURES = 2
_FIRST_PENALTY_SECONDS = 30.0
_LAST_PENALTY_SECONDS = 600.0


class FlapTracker:
    """Counts each shard's recent restarts and silences, and keeps one that has too many out of plans.

    The time for which a shard is set aside doubles with each further failure.
    """

    def __init__(self) -> None:
        self._incarnations: dict[str, str | None] = {}  # None while a shard is silent
        self._failures: dict[str, list[float]] = {}

    def observe(self, members: Collection[str], states: Mapping[str, ShardState], time: float) -> None:
        """Records a failure for each shard that has restarted or fallen silent since the last call."""
        known = {name: seen for name, seen in self._incarnations.items() if name in members}
        failures = {
            name: [t for t in self._failures.get(name, ()) if time - t < _MEMORY_SECONDS] for name in known
        }
        for name, seen in known.items():
            if seen and (name not in states or states[name].incarnation != seen):
                failures[name].append(time)
        self._failures = failures
        self._incarnations = dict.fromkeys(known) | {
            name: state.incarnation for name, state in states.items()
        }

    def has_answered(self, name: str) -> bool:
        return name in self._incarnations

    def is_set_aside(self, name: str, time: float) -> bool:
        failures = self._failures.get(name, [])
        if len(failures) <= _TOLERATED_FAILURES:
            return False
        penalty = _FIRST_PENALTY_SECONDS * 2.0 ** min(len(failures) - _TOLERATED_FAILURES - 1, 10)
        return time < failures[-1] + min(penalty, _LAST_PENALTY_SECONDS)
