"""Keeps the planner from relying on what the pods of release 0.1.0 cannot do."""

from dataclasses import replace

from layerline.control.decision import Decision
from layerline.control.observed_state import ObservedState
from layerline.protocol.coordinator_state import CoordinatorState

_FIRST_ARCHITECTURES = (
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "gemma2",
    "gemma3",
    "phi3",
    "gpt-oss",
    "deepseek2",
)


def awaits_new_shards(observed: ObservedState) -> bool:
    """Whether old shards, which do not know the model's architecture, may be about to be replaced."""
    old = not all(state.cache_groups for state in observed.states.values())
    return old and not observed.desired.complete and observed.profile.architecture not in _FIRST_ARCHITECTURES


def within_abilities(
    observed: ObservedState, coordinator: CoordinatorState, last: Decision | None
) -> ObservedState:
    """Returns the observation with no window or MTP head in its profile, unless every process can keep them.

    Gaining or losing a window pool recomputes all KV. So a model that has served without it waits until every
    shard has replied, or an old spare that fell silent now and then would turn the pool on and off. The same
    goes for the head, which is also left out if speculation is off. Large steps and host experts need the
    coordinator and only those shards that they are given to.
    """
    able = coordinator.cache_groups and all(state.cache_groups for state in observed.states.values())
    profile = observed.profile.under(observed.desired.shortcuts)
    if profile.window and not (able and (last is None or last.window_pool or observed.all_present)):
        profile = profile.without_window_pool()
    if profile.mtp and not (able and (last is None or last.mtp or observed.all_present)):
        profile = profile.without_mtp()
    return replace(observed, profile=profile, device_plans=coordinator.device_plans)
