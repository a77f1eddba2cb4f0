"""Decides which requests each replica's coordinator passes to which other replicas.

The Service spreads connections as it likes, so a canary's share is exact only if every coordinator splits its
own requests in the same way.
"""

from collections.abc import Mapping, Sequence

from layerline.protocol.coordinator_state import Routing, TrafficShare
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.policy.rollout import awaits_promotion
from layerline_operator.state.records import StoredCluster


def routes(
    stored: StoredCluster, spec: InferenceClusterSpec, serving: Mapping[int, str]
) -> dict[int, Routing]:
    """Returns each replica's routing. `serving` has the control address of each replica that serves."""
    states, rollout = stored.replicas, stored.rollout
    up = [index for index in sorted(serving) if states[index].opened and not states[index].retiring]
    steady = [index for index in up if states[index].arrived]
    proven = [index for index in steady if not awaits_promotion(stored, spec, states[index].blueprint)]
    # The canary of an earlier edit is on neither side, and passes all its requests on.
    canaries = [i for i in steady if i not in proven and states[i].blueprint == rollout.blueprint]
    canary = spec.rollout.canary
    percent = canary.percent if canary and canaries and not rollout.failure else 0

    def shares(index: int) -> tuple[TrafficShare, ...]:
        if not (canary and proven):
            return ()
        sides = [(canaries, percent), (proven, 100 - percent)]
        return tuple(share for side, part in sides if index not in side for share in divided(part, side))

    def divided(part: int, among: Sequence[int]) -> list[TrafficShare]:
        """Splits `part` percent as evenly as whole numbers allow among these replicas."""
        parts = {peer: (part + position) // len(among) for position, peer in enumerate(among)}
        return [TrafficShare(address=serving[peer], percent=share) for peer, share in parts.items() if share]

    def fallbacks(index: int) -> tuple[str, ...]:
        """Returns the best class of other replicas to take requests that this one cannot serve."""
        choices = (tuple(serving[peer] for peer in peers if peer != index) for peers in (proven, steady, up))
        return next(filter(None, choices), ())

    return {
        index: Routing(
            open=state.opened and not state.retiring, shares=shares(index), fallbacks=fallbacks(index)
        )
        for index, state in states.items()
    }
