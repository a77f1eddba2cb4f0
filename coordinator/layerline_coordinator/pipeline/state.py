"""Names the states that a supervisor takes its pipeline through, and the transitions that are allowed."""

from enum import Enum, auto


class PipelineState(Enum):
    """Says what one revision's pipeline is doing. The coordinator's public `phase` is derived from it."""

    # The shards are left alone, because another revision may be using them. A pipeline starts so.
    SUSPENDED = auto()
    # No plan has served since the start, or since the pipeline was last idle.
    LOADING = auto()
    # A plan serves, although the next one may be loading beside it.
    SERVING = auto()
    # The last plan was stopped on purpose between two steps, and the next one does not serve yet.
    SWITCHING = auto()
    # A plan has served, but none does now: a shard or a link was lost, or a switch failed.
    RECOVERING = auto()
    # The shards were let go for want of requests. The public phase for this is "Asleep".
    IDLE = auto()


PIPELINE_TRANSITIONS = {
    PipelineState.SUSPENDED: {PipelineState.LOADING, PipelineState.RECOVERING},
    PipelineState.LOADING: {PipelineState.SERVING, PipelineState.IDLE, PipelineState.SUSPENDED},
    PipelineState.SERVING: {PipelineState.SWITCHING, PipelineState.RECOVERING, PipelineState.SUSPENDED},
    PipelineState.SWITCHING: {PipelineState.SERVING, PipelineState.RECOVERING, PipelineState.SUSPENDED},
    PipelineState.RECOVERING: {PipelineState.SERVING, PipelineState.IDLE, PipelineState.SUSPENDED},
    PipelineState.IDLE: {PipelineState.LOADING, PipelineState.SUSPENDED},
}
