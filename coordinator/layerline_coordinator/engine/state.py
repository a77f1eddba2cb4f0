"""Names the engine's states, and the transitions between them that are allowed."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import TypeVar

State = TypeVar("State", bound=Enum)


class EngineState(Enum):
    """Says whether the engine has a pipeline to send steps to, and what its requests wait for if not."""

    # There is no pipeline, so requests are held, and the hold time runs whether or not any has come.
    HOLDING = auto()
    # Steps are sent as the scheduler makes them.
    SERVING = auto()
    # The steps in flight complete, but no new one is sent, so that the plan can change between two steps.
    PAUSED = auto()
    # The shards were let go on purpose, so the hold time runs only from the next request.
    IDLE = auto()


ENGINE_TRANSITIONS = {
    EngineState.HOLDING: {EngineState.SERVING, EngineState.IDLE},
    EngineState.SERVING: {EngineState.PAUSED, EngineState.HOLDING},
    EngineState.PAUSED: {EngineState.SERVING, EngineState.HOLDING},
    EngineState.IDLE: {EngineState.SERVING},
}


def check_transition(transitions: Mapping[State, Collection[State]], old: State, new: State) -> None:
    """Raises `RuntimeError` unless `new` is `old` itself or may follow it. Only a bug can cause that."""
    if new is not old and new not in transitions[old]:
        raise RuntimeError(f"{old} cannot be followed by {new}")
