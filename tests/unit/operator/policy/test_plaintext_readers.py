"""A source accepts plain HTTP for as long as a pod that needs it runs or could be created."""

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

CONFIG = OperatorConfig("operator", "shard")
NO_KEYS = Security()
MARK = "layerline.dev/source-tls"


def spec_of(group=None, **sections):
    shards = [{"name": "a"} | (group or {})]
    return parse_spec({"model": {"uri": "pvc://claim/a.gguf"}, "shards": shards} | sections)


def pods_of(template):
    templates = [template.coordinator(CLUSTER, 0, NO_KEYS), *template.shards(CLUSTER, 0).values()]
    return [read_pod(pod.pod("x")) for pod in templates]


def as_made_earlier(template):
    bodies = {group: body | {"metadata": {"annotations": {}}} for group, body in template.bodies.items()}
    return type(template)(model=template.model, choices=template.choices, bodies=bodies)


NEW = build_replica_template(CLUSTER, spec_of(), CONFIG)
OLD = as_made_earlier(NEW)


def test_an_earlier_pod_or_template_needs_it_until_the_last_has_gone():
    remain, edited = partial(PlaintextReaders().remain, security=NO_KEYS), {"nodeSelector": {"a": "b"}}
    half = build_replica_template(CLUSTER, spec_of(edited), CONFIG, [OLD])
    whole = build_replica_template(CLUSTER, spec_of(edited, coordinator=edited), CONFIG, [half])
    assert remain([OLD], []) and remain([OLD, NEW], pods_of(NEW)) and remain([half], [])
    assert all(remain([NEW], [replace(pod, leaving=True)]) for pod in pods_of(OLD))
    assert not remain([NEW], pods_of(NEW)) and not remain([whole], pods_of(whole))


@pytest.mark.parametrize("metadata", [None, {"annotations": None}, {"annotations": {MARK: None}}])
def test_no_pod_template_opens_the_source(metadata):
    template = build_replica_template(CLUSTER, spec_of({"podTemplate": {"metadata": metadata}}), CONFIG)
    assert not PlaintextReaders().remain([template], pods_of(template), NO_KEYS)


def test_a_new_pod_that_runs_an_earlier_image_needs_it_and_so_does_its_replacement():
    readers, pods = PlaintextReaders(), pods_of(NEW)
    readers.learn(pods, {pods[1].name: SimpleNamespace(source_tls=False)})
    readers.learn([], {})
    assert readers.remain([NEW], [], NO_KEYS) and readers.remain([], pods, NO_KEYS)
    readers.learn(pods, {pods[1].name: SimpleNamespace(source_tls=True)})
    assert not readers.remain([NEW], pods, NO_KEYS)


async def test_a_source_without_certificates_is_replaced_unasked_once_nothing_needs_it():
    kube = FakeKube()
    sources = SourcePods(CLUSTER, kube.children, CONFIG, LostPodDetector())

    async def after_a_reconcile(plaintext):
        await sources.observe(await kube.children.pods(), plaintext=plaintext)
        await sources.ensure_pods({"key": spec_of().model}, {}, update=False)
        return [pod.source_tls for pod in await kube.children.pods()], sources.in_plaintext

    await after_a_reconcile(False)
    (body,) = kube.objects.values()
    del body["metadata"]["annotations"][MARK]
    kube.children.invalidate_pods()
    assert await after_a_reconcile(True) == ([False], True)
    assert await after_a_reconcile(False) == ([True], True)
    assert await after_a_reconcile(False) == ([True], False)
