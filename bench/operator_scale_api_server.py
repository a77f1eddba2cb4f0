"""A real etcd and kube-apiserver on loopback, with no nodes and no controllers, and a client for them."""

import asyncio
import contextlib
import json
import secrets
import ssl
import urllib.request
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness import accepts, free_ports, running, wait_for
from layerline.spec.cluster import GROUP, PLURAL, VERSION

CRD = Path(__file__).parents[1] / "charts/layerline/crds/inferenceclusters.layerline.dev.yaml"
# As a service account it is queued by the API server's fairness rules, from which an administrator is exempt.
OPERATOR = "system:serviceaccount:layerline:operator"


class Api:
    """Calls the benchmark's API server, and reads its audit log."""

    def __init__(self, session, kubeconfig, audit_log, processes):
        self.processes = [psutil.Process(process.pid) for process in processes]
        self._session, self._audit_log = session, audit_log
        self.kubeconfig = kubeconfig  # the operator's

    async def call(self, method, path, body=None):
        """Returns None for what is not there."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._session.request(method, path, json=body, headers={"Content-Type": kind}) as reply:
            if reply.status == 404:
                return None
            if not reply.ok:
                raise RuntimeError(f"{method} {path}: {await reply.text()}")
            return await reply.json()

    async def watch(self, path):
        """The API server drops a watcher that falls behind, and the next watch starts with all there is."""
        while True:
            async with self._session.get(path, params={"watch": "1", "resourceVersion": "0"}) as reply:
                async for line in reply.content:
                    if (event := json.loads(line))["type"] != "ERROR":
                        yield event["type"], event["object"]

    @contextlib.contextmanager
    def auditing(self):
        """Yields what will count the operator's requests in this block, by verb and kind."""
        counts, start = Counter(), self._audit_log.stat().st_size
        yield counts
        with self._audit_log.open("rb") as log:
            log.seek(start)
            for entry in map(json.loads, log.read().split(b"\n")[:-1]):
                counts[entry["verb"], entry.get("objectRef", {}).get("resource", "")] += 1


@contextlib.asynccontextmanager
async def api_server(programs, folder):
    client, peer, port = free_ports(3)
    etcd, url = f"http://127.0.0.1:{client}", f"https://127.0.0.1:{port}"
    tokens = {"admin": secrets.token_hex(), OPERATOR: secrets.token_hex()}
    _write_settings(folder, url, tokens)
    etcd_flags = [
        *(f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls=http://127.0.0.1:{peer}"),
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
    ]
    flags = [
        *(f"--etcd-servers={etcd}", f"--cert-dir={folder}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--service-cluster-ip-range=10.96.0.0/16", f"--token-auth-file={folder}/tokens.csv"),
        *("--disable-admission-plugins=ServiceAccount", f"--service-account-issuer={url}"),
        *(f"--service-account-{kind}-file={folder}/accounts.key" for kind in ("key", "signing-key")),
        *(f"--audit-policy-file={folder}/audit.json", f"--audit-log-path={folder}/audit.log"),
    ]
    with running(programs / "etcd", *etcd_flags) as store:
        wait_for(store, lambda: accepts(client))
        with running(programs / "kube-apiserver", *flags) as server:
            wait_for(server, lambda: _is_ready(url, folder / "apiserver.crt", tokens["admin"]))
            async with aiohttp.ClientSession(
                url,
                connector=aiohttp.TCPConnector(ssl=_trusting(folder / "apiserver.crt"), limit=16),
                headers={"Authorization": f"Bearer {tokens['admin']}"},
                timeout=aiohttp.ClientTimeout(),
                read_bufsize=1 << 20,
            ) as session:
                api = Api(session, folder / "kubeconfig", folder / "audit.log", (store, server))
                await _install(api)
                yield api


def _trusting(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certificate)
    return context


def _is_ready(url, certificate, token):
    request = urllib.request.Request(f"{url}/readyz", headers={"Authorization": f"Bearer {token}"})
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=_trusting(certificate))
    with urllib.request.build_opener(*handlers).open(request, timeout=30):
        return True


async def _install(api):
    crd = yaml.safe_load(CRD.read_text())
    await api.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
    async with asyncio.timeout(60):
        while await api.call("GET", f"/apis/{GROUP}/{VERSION}/{PLURAL}") is None:
            await asyncio.sleep(0.1)


def _write_settings(folder, url, tokens):
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    audit = {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "users": [OPERATOR]}],
    }
    cluster = {"server": url, "certificate-authority": f"{folder}/apiserver.crt"}
    kubeconfig = {
        "current-context": "bench",
        "clusters": [{"name": "bench", "cluster": cluster}],
        "users": [{"name": "bench", "user": {"token": tokens[OPERATOR]}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
    }
    users = f"{tokens['admin']},admin,1,system:masters\n"
    users += f"{tokens[OPERATOR]},{OPERATOR},2,system:serviceaccounts\n"
    (folder / "accounts.key").write_bytes(key)
    (folder / "audit.json").write_text(json.dumps(audit))
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    (folder / "tokens.csv").write_text(users)
