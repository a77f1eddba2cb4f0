"""Decides whether the sources must still accept plain HTTP, for the sake of an earlier release's pods."""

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
        # Such pods are remembered by version, so that a replacement is known before it answers.
        self._versions: set[str] = set()

    def learn(self, pods: Sequence[Pod], states: Mapping[str, ShardState | CoordinatorState]) -> None:
        """Records which of the pods say that they cannot use mutual TLS. `states` are by pod name."""
        heard = [(pod.version, states[pod.name].source_tls) for pod in pods if pod.name in states]
        self._versions -= {version for version, _ in heard}
        self._versions |= {version for version, reads_tls in heard if not reads_tls}

    def remain(self, templates: Iterable[ReplicaTemplate], pods: Sequence[Pod], security: Security) -> bool:
        """Returns whether such a pod runs, or could come back with a recovery, a wake-up or a rollback."""
        return any(self._makes_one(template, security) for template in templates) or any(
            pod.role in ("shard", "coordinator") and (not pod.source_tls or pod.version in self._versions)
            for pod in pods
        )

    def _makes_one(self, template: ReplicaTemplate, security: Security) -> bool:
        return has_pods_of_first_release(template.bodies) or bool(
            template.versions(security) & set(map(body_version, self._versions))
        )
