"""Has a node pull a new shard image before its shard is replaced, so that no request waits for the pull."""

from collections.abc import Mapping, Sequence

from layerline_operator.children.client import ChildClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.manifests.prepull_pod import prepull_template


class ImagePrePuller:
    """Runs a short-lived pod on each of a replica's nodes that has yet to pull its new shard image."""

    def __init__(self, cluster: ClusterRef, children: ChildClient, images: OperatorConfig) -> None:
        self._cluster = cluster
        self._children = children
        self._config = images
        self._done: set[tuple[str | None, str | None]] = set()  # Each pair is a node and an image.

    async def pull(
        self, shards: Sequence[Pod], wanted: Mapping[str, PodTemplate], pods: Sequence[Pod]
    ) -> bool:
        """Starts and deletes pre-pull pods, and returns whether the nodes of `shards` are done pulling.

        `wanted` has each group's new template, and `pods` are the pre-pull pods that exist.
        """
        needs = {
            (shard.node, template.image): template
            for shard in shards
            if shard.started and (template := wanted.get(shard.group)) and template.image
        }
        # However a pre-pull pod ended, there is no more to learn from it.
        self._done |= {(pod.node, pod.image) for pod in pods if pod.ended}
        self._done |= {(shard.node, shard.image) for shard in shards if shard.started}
        images = {template.image for template in wanted.values()}
        self._done = {(node, image) for node, image in self._done if image in images}
        missing = needs.keys() - self._done
        for pod in pods:
            if (pod.node, pod.image) not in missing:
                await self._children.write_off(pod)
        for node, image in missing - {(pod.node, pod.image) for pod in pods}:
            template = prepull_template(self._cluster, needs[node, image], str(node), self._config)
            if await self._children.create(template):
                self._done.add((node, image))  # A quota with no room for the pod must not stop the rollout.
        return not missing
