"""For how long a source answers plain HTTP: for as long as a pod that needs it runs or could be made."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from layerline.spec.cluster import parse_spec
from layerline.spec.security import Security
from layerline_operator.children.source_pods import SourcePods
from layerline_operator.kube.pods import read_pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.policy.plaintext_readers import PlaintextReaders
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER, FakeKube

IMAGES = OperatorConfig("operator", "shard")
NO_KEYS = Security()
MARK = "layerline.dev/source-tls"


def spec_of(group=None, **sections):
    shards = [{"name": "a"} | (group or {})]
    return parse_spec({"model": {"uri": "pvc://claim/a.gguf"}, "shards": shards} | sections)


def pods_of(blueprint):
    templates = [blueprint.coordinator(CLUSTER, 0, NO_KEYS), *blueprint.shards(CLUSTER, 0).values()]
    return [read_pod(template.pod("x")) for template in templates]


def as_made_earlier(blueprint):
    bodies = {group: body | {"metadata": {"annotations": {}}} for group, body in blueprint.bodies.items()}
    return type(blueprint)(model=blueprint.model, choices=blueprint.choices, bodies=bodies)


NEW = build_replica_template(CLUSTER, spec_of(), IMAGES)
OLD = as_made_earlier(NEW)


def test_an_earlier_pod_or_blueprint_needs_it_until_the_last_has_gone():
    remain, edited = partial(PlaintextReaders().remain, security=NO_KEYS), {"nodeSelector": {"a": "b"}}
    half = build_replica_template(CLUSTER, spec_of(edited), IMAGES, [OLD])
    whole = build_replica_template(CLUSTER, spec_of(edited, coordinator=edited), IMAGES, [half])
    assert remain([OLD], []) and remain([OLD, NEW], pods_of(NEW)) and remain([half], [])
    assert all(remain([NEW], [replace(pod, leaving=True)]) for pod in pods_of(OLD))
    assert not remain([NEW], pods_of(NEW)) and not remain([whole], pods_of(whole))


@pytest.mark.parametrize("metadata", [None, {"annotations": None}, {"annotations": {MARK: None}}])
def test_no_pod_template_opens_the_source(metadata):
    blueprint = build_replica_template(CLUSTER, spec_of({"podTemplate": {"metadata": metadata}}), IMAGES)
    assert not PlaintextReaders().remain([blueprint], pods_of(blueprint), NO_KEYS)


def test_a_new_pod_that_runs_an_earlier_image_needs_it_and_so_does_its_replacement():
    readers, pods = PlaintextReaders(), pods_of(NEW)
    readers.learn(pods, {pods[1].name: SimpleNamespace(source_tls=False)})
    readers.learn([], {})
    assert readers.remain([NEW], [], NO_KEYS) and readers.remain([], pods, NO_KEYS)
    readers.learn(pods, {pods[1].name: SimpleNamespace(source_tls=True)})
    assert not readers.remain([NEW], pods, NO_KEYS)


async def test_a_source_without_certificates_is_replaced_unasked_once_nothing_needs_it():
    kube = FakeKube()
    sources = SourcePods(CLUSTER, kube.children, IMAGES, LostPodDetector())

    async def after_a_pass(plaintext):
        await sources.observe(await kube.children.pods(), plaintext=plaintext)
        await sources.ensure_pods({"key": spec_of().model}, {}, update=False)
        return [pod.source_tls for pod in await kube.children.pods()], sources.in_plaintext

    await after_a_pass(False)
    (body,) = kube.objects.values()
    del body["metadata"]["annotations"][MARK]
    kube.children.invalidate_pods()
    assert await after_a_pass(True) == ([False], True)
    assert await after_a_pass(False) == ([True], True)
    assert await after_a_pass(False) == ([True], False)
