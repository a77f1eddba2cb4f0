"""Whether the sources must still answer plain HTTP, for the sake of an earlier release's pods. No I/O."""

from collections.abc import Iterable, Mapping, Sequence

from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.shard_state import ShardState
from layerline.spec.security import Security
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.memory_requests import body_version
from layerline_operator.state.replica_template import ReplicaTemplate, has_pods_of_first_release


class PlaintextReaders:
    """Knows which shards and coordinators cannot read from a source under mutual TLS.

    Those that an earlier release made lack an annotation. One that this release made may still run an
    earlier image, which its pod template names, and that shows only in what the pod says of itself.
    """

    def __init__(self) -> None:
        self._versions: set[str] = set()  # by template, so that a replacement is known before it answers

    def learn(self, pods: Sequence[Pod], states: Mapping[str, ShardState | CoordinatorState]) -> None:
        """Takes in what the pods have said, by name."""
        heard = [(pod.version, states[pod.name].source_tls) for pod in pods if pod.name in states]
        self._versions -= {version for version, _ in heard}
        self._versions |= {version for version, able in heard if not able}

    def remain(self, blueprints: Iterable[ReplicaTemplate], pods: Sequence[Pod], security: Security) -> bool:
        """Whether such a pod runs, or could be made again by a recovery, a waking or a rollback."""
        return any(self._makes_one(blueprint, security) for blueprint in blueprints) or any(
            pod.role in ("shard", "coordinator") and (not pod.source_tls or pod.version in self._versions)
            for pod in pods
        )

    def _makes_one(self, blueprint: ReplicaTemplate, security: Security) -> bool:
        return has_pods_of_first_release(blueprint.bodies) or bool(
            blueprint.versions(security) & set(map(body_version, self._versions))
        )
