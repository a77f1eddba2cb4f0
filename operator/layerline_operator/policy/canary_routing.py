"""Which requests each replica's coordinator passes to which others. No I/O.

The Service spreads connections as it likes, so a canary's share is exact only if every coordinator splits
its own requests in the same way.
"""

from collections.abc import Mapping, Sequence

from layerline.protocol.coordinator_state import Routing, TrafficShare
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.policy.rollout import awaits_promotion
from layerline_operator.state.records import StoredCluster


def routes(
    stored: StoredCluster, spec: InferenceClusterSpec, serving: Mapping[int, str]
) -> dict[int, Routing]:
    """`serving` has the control address of each replica that answers requests."""
    slots, rollout = stored.replicas, stored.rollout
    up = [index for index in sorted(serving) if slots[index].opened and not slots[index].retiring]
    steady = [index for index in up if slots[index].arrived]
    proven = [index for index in steady if not awaits_promotion(stored, spec, slots[index].blueprint)]
    # The canary of an earlier edit is on neither side, and passes all its requests on.
    on_trial = [i for i in steady if i not in proven and slots[i].blueprint == rollout.blueprint]
    canary = spec.rollout.canary
    percent = canary.percent if canary and on_trial and not rollout.failure else 0

    def shares(index: int) -> tuple[TrafficShare, ...]:
        if not (canary and proven):
            return ()
        sides = [(on_trial, percent), (proven, 100 - percent)]
        return tuple(share for side, part in sides if index not in side for share in divided(part, side))

    def divided(part: int, among: Sequence[int]) -> list[TrafficShare]:
        parts = {peer: (part + position) // len(among) for position, peer in enumerate(among)}
        return [TrafficShare(address=serving[peer], percent=share) for peer, share in parts.items() if share]

    def fallbacks(index: int) -> tuple[str, ...]:
        choices = (tuple(serving[peer] for peer in peers if peer != index) for peers in (proven, steady, up))
        return next(filter(None, choices), ())

    return {
        index: Routing(
            open=slot.opened and not slot.retiring, shares=shares(index), fallbacks=fallbacks(index)
        )
        for index, slot in slots.items()
    }
