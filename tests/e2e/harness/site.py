"""The cluster under test: its nodes, the installed chart, and a claim with models on it."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from e2e.harness.kubectl import (
    HTTP,
    NAMESPACE,
    CommandFailed,
    apply,
    create_namespace,
    get,
    kubectl,
    manifest,
    run,
    until,
)

ROOT = Path(__file__).parents[3]
ON_TESTBED = bool(os.environ.get("LAYERLINE_E2E_TESTBED"))
OPERATOR_IMAGE = os.environ.get("LAYERLINE_E2E_OPERATOR_IMAGE", "localhost/layerline-operator:e2e")
SHARD_IMAGE = os.environ.get("LAYERLINE_E2E_SHARD_IMAGE", "localhost/layerline-shard:e2e")
OPERATOR = "deployment/e2e-operator"
HUB = f"http://hub.{NAMESPACE}.svc:8000"
HUB_TOKEN = "hf_made_up_for_tests"

needs_testbed = pytest.mark.skipif(not ON_TESTBED, reason="only the testbed can cut a node's power or cable")


def script(name):
    return (ROOT / "tests/e2e/in_pods" / name).read_text()


class Site:
    """Installs layerline on a Kubernetes cluster, and causes the faults of its nodes."""

    def __init__(self):
        nodes = [node for node in get("nodes")["items"] if not node["spec"].get("taints")]
        self.nodes = [node["metadata"]["name"] for node in nodes]
        assert len(self.nodes) >= 2, "the tests need two nodes without taints"
        # No test harms this node. It has the operator, the claim and usually the coordinator.
        self.home = self.nodes[0]
        self._home_address = nodes[0]["status"]["addresses"][0]["address"]
        self._uploaded = set()
        self._servers = {}  # by claim
        self._proxy = None
        self.selectors = {
            node["metadata"]["name"]: {
                "kubernetes.io/hostname": node["metadata"]["labels"]["kubernetes.io/hostname"]
            }
            for node in nodes
        }
        self.at_home = {"nodeSelector": self.selectors[self.home]}

    def set_up(self, root=ROOT, **values):
        create_namespace(NAMESPACE)
        self._create_server("hub", "models", "hub.py", "/models/hub", HUB_TOKEN)
        self.apply_crds(root)
        self._proxy = subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True)
        self._proxy_address = re.search(r"\S+:\d+", self._proxy.stdout.readline())[0]
        self.install(root, **values)
        kubectl("wait", "pod/hub", "--for=condition=Ready", "--timeout=300s")

    def tear_down(self):
        if self._proxy:
            self._proxy.terminate()
            self._proxy.wait()
        if not ON_TESTBED:
            run("helm", "uninstall", "e2e", "--namespace", NAMESPACE)
            kubectl("delete", "namespace", NAMESPACE)

    def apply_crds(self, root=ROOT):
        """Helm installs a CRD but never updates one."""
        kubectl("apply", "--server-side", "--force-conflicts", "-f", root / "crds")

    def install(self, root=ROOT, **values):
        images = {"operator": OPERATOR_IMAGE, "shard": SHARD_IMAGE, "pullPolicy": "IfNotPresent"}
        values = {"images": images, **self.at_home, **values}
        command = ["helm", "upgrade", "--install", "e2e", root / "charts/layerline", "--namespace", NAMESPACE]
        run(*command, "--values", "-", stdin=json.dumps(values))
        self._await_operators(values.get("replicas", 2))

    def read(self, path, api="api/v1", **query):
        """Reads through a proxy, since starting kubectl for each poll would take CPU from the pods."""
        reply = HTTP.get(f"http://{self._proxy_address}/{api}/namespaces/{NAMESPACE}/{path}", params=query)
        if not reply.is_success:
            raise CommandFailed(f"GET {path}: {reply.text}")
        return reply.json()

    def operators(self):
        return self.read("pods", labelSelector="app.kubernetes.io/component=operator")["items"]

    def leader(self):
        return get("lease/layerline-operator")["spec"]["holderIdentity"].rpartition("-")[0]

    @contextmanager
    def operator_down(self):
        kubectl("scale", OPERATOR, "--replicas=0")
        try:
            self._await_operators(0)
            yield
        finally:
            kubectl("scale", OPERATOR, "--replicas=2")

    def url(self, service):
        """It leads through kube-proxy on the testbed, and elsewhere through the API server's proxy."""
        if ON_TESTBED:
            return f"http://{self._home_address}:{get('service', service)['spec']['ports'][0]['nodePort']}"
        return f"http://{self._proxy_address}/api/v1/namespaces/{NAMESPACE}/services/{service}:8080/proxy"

    def start_server(self, name, script_name, *arguments):
        """Creates a further claim, with a pod and a Service of the same name that serve it."""
        self._create_server(name, name, script_name, *arguments)
        kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=300s")

    def on_claim(self, command, stdin=None, claim="models"):
        kubectl("exec", "-i", self._servers[claim], "--", "sh", "-ec", f"cd /models; {command}", stdin=stdin)

    def upload(self, path, name=None, claim="models"):
        name = name or path.name
        if (claim, name) not in self._uploaded:
            with path.open("rb") as file:
                self.on_claim(f"mkdir -p $(dirname {name}); cat >{name}", stdin=file, claim=claim)
            self._uploaded.add((claim, name))
        return f"pvc://{claim}/{name}"

    @contextmanager
    def drained(self, node, cluster):
        """Evicts only one resource's pods, since the cluster may not be ours alone."""
        try:
            selector = f"--pod-selector=layerline.dev/cluster={cluster}"
            kubectl("drain", node, selector, "--delete-emptydir-data", "--timeout=240s")
            yield
        finally:
            kubectl("uncordon", node)

    @contextmanager
    def powered_off(self, node):
        run(ROOT / "tests/e2e/testbed/down.sh", "node", node.removeprefix("node"))
        try:
            yield
        finally:
            run(ROOT / "tests/e2e/testbed/up.sh", "node", node.removeprefix("node"))
            until(f"{node} to lose its taints", lambda: not get("node", node)["spec"].get("taints"))

    @contextmanager
    def partitioned(self, node):
        """The tests run in the network namespace that holds the other end of each node's cable."""
        run("ip", "link", "set", node, "down")
        try:
            yield
        finally:
            run("ip", "link", "set", node, "up")

    def _await_operators(self, count):
        kubectl("rollout", "status", OPERATOR, "--timeout=180s")
        until(f"{count} operator pods", lambda: len(self.operators()) == count)

    def _create_server(self, name, claim, script_name, *arguments):
        """One pod both serves the claim, mounted at /models, on port 8000 and lets the tests write to it."""
        self._servers[claim] = name
        request = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "4Gi"}}}
        if ON_TESTBED:
            folder = Path(os.environ["TESTBED"], "state", os.environ["TESTBED_CLUSTER"], "shared", claim)
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
            volume = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "4Gi"}}
            apply(
                manifest("v1", "PersistentVolume", claim, spec=volume | {"hostPath": {"path": str(folder)}})
            )
            request["volumeName"] = claim
        apply(manifest("v1", "PersistentVolumeClaim", claim, spec=request))
        container = {
            "name": name,
            "image": OPERATOR_IMAGE,
            "imagePullPolicy": "IfNotPresent",
            "command": ["python", "-c", script(script_name), *arguments],
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": claim}}],
            "securityContext": {
                "runAsNonRoot": True,
                "fsGroup": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "terminationGracePeriodSeconds": 1,
        }
        pod = manifest("v1", "Pod", name, spec=spec | self.at_home)
        pod["metadata"]["labels"] = {"app": name}
        apply(pod)
        apply(manifest("v1", "Service", name, spec={"selector": {"app": name}, "ports": [{"port": 8000}]}))
