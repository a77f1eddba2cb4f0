"""The operator's side of a certificate rotation, with fake pods that mount the Secrets when told to."""

import base64
import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from layerline.errors import LayerlineError
from layerline.rpc import tls
from layerline.spec.security import Security
from layerline_operator.children import certificate_rotation
from layerline_operator.children.certificate_rotation import CertificateRotator
from layerline_operator.kube.pods import Pod
from support.fake_kube import CLUSTER, FakeKube

START = datetime(2030, 1, 1, tzinfo=UTC)
PODS = [
    Pod("a", node="n"),
    Pod("b", node="n"),
    Pod("c", role="coordinator", node="n"),
    Pod("d", role="source", node="n", source_tls=True),
]


class World:
    """A rotator over a fake API server. `mounted` has the certificates that each pod uses."""

    def __init__(self, monkeypatch):
        self.kube, self.mounted = FakeKube(), {}
        self.restart()

        async def pods():
            return [*PODS, Pod("unscheduled"), Pod("source without certificates", role="source", node="n")]

        async def fingerprint_on(pod):
            return self.mounted[pod.name].fingerprint

        monkeypatch.setattr(self.kube.children, "pods", pods)
        monkeypatch.setattr(certificate_rotation, "_fingerprint_on", fingerprint_on)

    def restart(self):
        self.rotator = CertificateRotator(CLUSTER, self.kube.children)

    def secret(self, role):
        data = self.kube.objects["Secret", f"smol-{role}-tls"]["data"]
        ca, crt, key = (base64.b64decode(data[name]).decode() for name in ("ca.crt", "tls.crt", "tls.key"))
        return tls.Certificates(authorities=ca, certificate=crt, key=key)

    def sync(self, pods=PODS):
        """Gives these pods the Secrets' present content, as their kubelets would."""
        self.mounted |= {pod.name: self.secret(pod.role) for pod in pods}

    async def reconcile(self, days=0.0, **security):
        await self.rotator.reconcile(Security(**security), START + timedelta(days=days))

    def events(self):
        return [body["reason"] for (kind, _), body in self.kube.objects.items() if kind == "Event"]


@pytest.fixture
async def world(monkeypatch):
    world = World(monkeypatch)
    await world.reconcile()
    world.sync()
    return world


def trusts(verifier, holder):
    leaf = x509.load_pem_x509_certificate(holder.certificate.encode())
    authorities = x509.load_pem_x509_certificates(verifier.authorities.encode())
    return any(leaf.verify_directly_issued_by(ca) is None for ca in authorities if ca.subject == leaf.issuer)


async def test_certificates_name_cluster_and_role_and_outlast_the_operator(world):
    first = world.secret("shard")
    subject = x509.load_pem_x509_certificate(first.certificate.encode()).subject
    assert [attribute.value for attribute in subject] == ["team", "smol", "shard"]
    world.restart()
    await world.reconcile(days=89)
    assert world.secret("shard") == first and not world.events()


@pytest.mark.parametrize("seed", range(10))
async def test_any_two_can_talk_however_late_the_kubelets_and_whenever_the_operator_restarts(world, seed):
    chance, old = random.Random(seed), world.secret("coordinator")
    for _ in range(200):
        if chance.random() < 0.3:
            world.restart()
        await world.reconcile(**({"days": 90} if seed % 2 else {"rotation": 1}))
        world.sync(chance.sample(PODS, 1))
        everyone = [*world.mounted.values(), tls.source()(), world.secret("shard")]
        assert all(trusts(one, other) for one in everyone for other in everyone)
        if len(world.events()) == 2:
            break
    assert world.events() == ["RotatingCertificates", "RotatedCertificates"]
    assert not any(trusts(one, old) for one in everyone)


async def test_a_pod_that_never_gets_the_files_holds_a_step_up_for_a_quarter_of_an_hour(world):
    old = world.secret("shard")
    for minutes, shown in [(0, True), (14, True), (16, False)]:
        await world.reconcile(days=minutes / 1440, rotation=1)
        assert (world.secret("shard").certificate == old.certificate) == shown


async def test_time_without_an_operator_does_not_count_towards_a_steps_timeout(world):
    old = world.secret("shard")
    await world.reconcile(rotation=1)
    world.restart()
    await world.reconcile(days=1, rotation=1)
    assert world.secret("shard").certificate == old.certificate


async def test_expired_certificates_are_replaced_at_once(world):
    old = world.secret("shard")
    await world.reconcile(days=366)
    assert not trusts(world.secret("shard"), old)


async def test_a_record_with_no_source_certificate_serves_on_and_gains_one_at_the_next_rotation(world):
    data = world.kube.objects["Secret", "smol-certificates"]["data"]
    record, shard = json.loads(base64.b64decode(data["certificates.json"])), world.secret("shard")
    # These roles are all that the previous release can read.
    assert record["shown"]["roles"].keys() == {"operator", "coordinator", "shard"}
    del record["shown"]["source"]
    data["certificates.json"] = base64.b64encode(json.dumps(record).encode()).decode()
    world.kube.children._checked.clear()
    world.restart()
    await world.reconcile()
    assert world.secret("source") == world.secret("shard") == shard and not world.events()
    for _ in range(4):
        await world.reconcile(rotation=1)
        world.sync()
    subject = x509.load_pem_x509_certificate(world.secret("source").certificate.encode()).subject
    assert [attribute.value for attribute in subject] == ["team", "smol", "source"]


async def test_a_record_of_a_later_release_is_left_alone(world):
    world.kube.objects["Secret", "smol-certificates"]["data"] = {"certificates.json": "eyJ2ZXJzaW9uIjoyfQ=="}
    world.restart()
    with pytest.raises(LayerlineError, match="cannot read the Secret smol-certificates"):
        await world.reconcile()
