"""Defines the snapshot of a spec and its pods from which a replica is built."""

from collections.abc import Sequence
from functools import cached_property

from pydantic.alias_generators import to_camel

from layerline.protocol.model_location import ModelLocation
from layerline.record import Record
from layerline.spec.cluster import InferenceClusterSpec, parse_spec
from layerline.spec.runtime import Speculation
from layerline.spec.security import Security
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import SOURCE_TLS_ANNOTATION, ClusterRef, fingerprint
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.coordinator_pod import coordinator_body, coordinator_template
from layerline_operator.manifests.key_mounts import wanted_secrets, with_keys
from layerline_operator.manifests.pod_template import PodTemplate, pod_template
from layerline_operator.manifests.shard_pod import shard_body
from layerline_operator.manifests.source_pod import model_identity

# An edit of these sections applies to every replica at once, with no rollout.
_NOT_ROLLED = ("replicas", "rollout", "service", "recovery", "rebalance", "security")
# These sections are left out of the intent. The model counts there by its identity alone.
_NOT_PLANNED = ("model", "coordinator", "observability")
_THREAD_LIMITS = {"prefill_threads", "decode_threads"}
COORDINATOR = ""  # This is the key of the coordinator's body. No shard group can have this name.


class ReplicaTemplate(Record):
    """All that a replica is built from, much as a ReplicaSet's template is for a Deployment.

    It is stored whole, so that the very same pods can be created again after an edit of the spec or an
    upgrade of the operator.
    """

    model: str  # This is the model's identity, under which it is pinned.
    choices: Document  # These are the sections of the spec that are rolled out.
    bodies: dict[str, Document]  # These are the pods by group, as the release that first built them did.

    @cached_property
    def spec(self) -> InferenceClusterSpec:
        return parse_spec(self.choices)

    @cached_property
    def intent(self) -> str:
        """A hash that changes with whatever bears on the plan."""
        planned = {key: value for key, value in self.choices.items() if key not in _NOT_PLANNED}
        return fingerprint([self.model, planned])

    @cached_property
    def id(self) -> str:
        return fingerprint([self.intent, self.bodies])

    @cached_property
    def _shard_versions(self) -> set[str]:
        return {fingerprint(body) for group, body in self.bodies.items() if group != COORDINATOR}

    def versions(self, security: Security) -> set[str]:
        """Returns the versions of its pods, without any chosen memory request."""
        return self._shard_versions | {fingerprint(self._coordinator_body(security))}

    def rolled_part_of(self, choices: Document) -> Document:
        """Returns an earlier template's `choices`, less the thread limits if this one rolls out none."""
        if has_pods_of_first_release(self.bodies):
            return choices
        limits = set(map(to_camel, _THREAD_LIMITS))
        runtime = {name: value for name, value in choices.get("runtime", {}).items() if name not in limits}
        return choices | {"runtime": runtime}

    def served(self, pinned: ModelLocation) -> ModelLocation:
        """Returns the model with this template's options, which are part of its revision."""
        # They are set only for pods of release 0.1.0.
        limits = self.spec.runtime.model_dump(include=_THREAD_LIMITS)
        return pinned.model_copy(update={"options": self.spec.model_options().model_copy(update=limits)})

    def coordinator(self, cluster: ClusterRef, replica: int, security: Security) -> PodTemplate:
        """Returns the coordinator's pod template. `security` is today's, however old the rest is."""
        return coordinator_template(cluster, self._coordinator_body(security), replica)

    def shards(self, cluster: ClusterRef, replica: int) -> dict[str, PodTemplate]:
        """Returns the shards' pod templates by group, without any chosen memory request."""
        return {
            group: pod_template(cluster, "shard", group, body, replica=replica)
            for group, body in self.bodies.items()
            if group != COORDINATOR
        }

    def _coordinator_body(self, security: Security) -> Document:
        return with_keys(self.bodies[COORDINATOR], wanted_secrets(security))


def build_replica_template(
    cluster: ClusterRef,
    spec: InferenceClusterSpec,
    config: OperatorConfig,
    earlier: Sequence[ReplicaTemplate] = (),
) -> ReplicaTemplate:
    """Returns the template for a spec.

    A pod that the user's edits leave alone is taken from the first of `earlier` that has it unedited, so that
    a new release replaces no pod unasked.
    """
    today = _bodies(cluster, spec, config)
    kept: dict[str, Document] = {}
    for template in reversed(earlier):
        unedited = _bodies(cluster, template.spec, config)
        kept |= {group: template.bodies[group] for group in today if unedited.get(group) == today[group]}
    # A pod of release 0.1.0 takes thread limits only with a revision, so they are rolled out while one stays.
    choices = _rolled(spec, with_thread_limits=has_pods_of_first_release(kept))
    return ReplicaTemplate(model=model_identity(spec.model), choices=choices, bodies=today | kept)


def has_pods_of_first_release(bodies: dict[str, Document]) -> bool:
    """Returns whether release 0.1.0 built any of these pod bodies. All later ones carry an annotation."""
    return not all(map(_is_annotated, bodies.values()))


def _is_annotated(body: Document) -> bool:
    match body:  # A user's pod template may have put anything there.
        case {"metadata": {"annotations": dict(annotations)}}:
            return SOURCE_TLS_ANNOTATION in annotations
    return False


def _rolled(spec: InferenceClusterSpec, *, with_thread_limits: bool) -> Document:
    """Returns the part of the spec that is rolled out. It omits fields that affect no plan, output or pod."""
    unset = dict.fromkeys({"structured_output", *(() if with_thread_limits else _THREAD_LIMITS)})
    plain = {
        "cache": spec.cache.model_copy(update={"prefixes": None}),
        "runtime": spec.runtime.model_copy(update={"speculation": Speculation(), **unset}),
        "limits": spec.limits.affecting_the_plan(),
    }
    return {
        key: value for key, value in spec.model_copy(update=plain).choices().items() if key not in _NOT_ROLLED
    }


def _bodies(cluster: ClusterRef, spec: InferenceClusterSpec, config: OperatorConfig) -> dict[str, Document]:
    shards = {group.name: shard_body(cluster, spec, group, config) for group in spec.shards}
    return shards | {COORDINATOR: coordinator_body(cluster, spec, config)}
