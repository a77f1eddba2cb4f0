"""Eight clients that ask again and again, and note which revision gave which answer."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from e2e.harness.kubectl import HTTP, bearer, kubectl, until
from e2e.harness.site import ON_TESTBED
from e2e.harness.streams import REQUESTS

GPU = "nvidia.com/gpu" if ON_TESTBED else "example.com/gpu"
# Long completions keep both cores busy, so that pods start slowly. `make test-long` can afford them.
LENGTH = {"max_tokens": 12} if os.environ.get("LAYERLINE_E2E_LIGHT_LOAD") else {}


@contextmanager
def only_gpus(site, count):
    """Made-up GPUs, spread over the nodes. Shards that each ask for one leave no room for a further pod."""

    def advertise(node, amount):
        patch = json.dumps({"status": {"capacity": {GPU: amount}, "allocatable": {GPU: amount}}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

    for position, node in enumerate(site.nodes):
        advertise(node, str((count + position) // len(site.nodes)))
    try:
        yield
    finally:
        for node in site.nodes:
            advertise(node, None)


def answer(http, url, index, key="none"):
    """The revision and the text. With no retry, which would hide a failed request."""
    request = REQUESTS[index] | LENGTH | {"model": "any", "stream": True, "ignore_eos": True}
    reply = http.post(f"{url}/v1/chat/completions", json=request, headers=bearer(key), timeout=240)
    assert reply.is_success, reply.text
    lines = reply.text.split("\n")
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert "choices" in chunks[-1] and chunks[-1]["choices"][0]["finish_reason"] == "length", chunks[-1]
    (revision,) = {chunk["system_fingerprint"] for chunk in chunks}
    return revision, "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def reference(resource):
    """Every answer of the revision that serves, undisturbed."""
    url, indices = resource.url, range(len(REQUESTS))
    with ThreadPoolExecutor(len(indices)) as pool:
        answers = set(pool.map(lambda index: (index, *answer(HTTP, url, index, resource.key)), indices))
    assert len({revision for _, revision, _ in answers}) == 1
    return answers


class Load:
    """Leaving it raises if a request has failed. Half of the clients keep their connections open."""

    def __init__(self, resource, pause=0.3):
        self._url, self._key, self._pause = resource.url, resource.key, pause
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(len(REQUESTS))
        self.answers = []  # the request's index, the revision and the text, in order of arrival

    def __enter__(self):
        self._clients = [self._pool.submit(self._ask, index) for index in range(len(REQUESTS))]
        try:
            self.next_revisions(len(REQUESTS))
        except BaseException:
            self._stopping.set()
            raise
        return self

    def __exit__(self, kind, *_):
        self._stopping.set()
        self._pool.shutdown(wait=False)
        if kind is None:
            for client in self._clients:
                client.result()

    def next_revisions(self, count):
        """Those that give the next answers."""
        start = len(self.answers)

        def arrived():
            for client in self._clients:
                if client.done():
                    client.result()
            return len(self.answers) >= start + count

        until(f"{count} more answers", arrived, pause=0.05)
        return [revision for _, revision, _ in self.answers[start : start + count]]

    def _ask(self, index):
        limits = httpx.Limits(max_keepalive_connections=index % 2)
        with httpx.Client(trust_env=False, limits=limits) as http:
            while not self._stopping.wait(self._pause):
                self.answers.append((index, *answer(http, self._url, index, self._key)))
