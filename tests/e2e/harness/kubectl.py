"""kubectl and helm, and waiting."""

import json
import subprocess
import time

import httpx

NAMESPACE = "layerline-e2e"
# One client, since making one costs more than a request. It keeps no connection to a pod that may be gone.
HTTP = httpx.Client(trust_env=False, timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


class CommandFailed(Exception):
    """A command or an API call failed. The message has what it said."""


def run(*command, stdin=None):
    feed = {"input": stdin.encode()} if isinstance(stdin, str) else {"stdin": stdin or subprocess.DEVNULL}
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=400, **feed)
    if result.returncode:
        raise CommandFailed(f"{' '.join(map(str, command))[:300]}: {result.stderr.decode()}")
    return result.stdout.decode()


def kubectl(*arguments, namespace=NAMESPACE, stdin=None):
    return run("kubectl", "--namespace", namespace, *arguments, stdin=stdin)


def get(*arguments, namespace=NAMESPACE):
    return json.loads(kubectl("get", *arguments, "-o", "json", namespace=namespace))


def apply(body, *flags, namespace=NAMESPACE):
    return kubectl("apply", *flags, "-f", "-", namespace=namespace, stdin=json.dumps(body))


def manifest(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def create_namespace(name):
    body = manifest("v1", "Namespace", name)
    body["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    apply(body)
    until(f"{name}'s service account", lambda: get("serviceaccounts", namespace=name)["items"])


def until(what, probe, seconds=150, pause=0.25):
    """Returns the first true result. The limit is for a hang, not a claim about speed."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return result
