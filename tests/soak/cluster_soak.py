"""Mixed load through random kills, drains, upgrades and rotations. Run it by `make soak-cluster`."""

import json
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jsonschema
import pytest

from e2e.conftest import create, pytest_runtest_makereport, site  # noqa: F401
from e2e.harness.kubectl import HTTP, CommandFailed, kubectl, until
from e2e.harness.load import Load, reference
from e2e.harness.resource import group
from e2e.harness.site import script
from support.models import converted

MINUTES = float(os.environ.get("LAYERLINE_SOAK_MINUTES", "30"))
SEED = int(os.environ.get("LAYERLINE_SOAK_SEED", "0"))
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
# Of the peak in the middle third of the run, which the peak in the last third may pass by so much.
TOLERANCE = 0.03


class OtherClients:
    """Two that send what `Load` does not. Every prompt is new, so that no cache comes to rest."""

    def __init__(self, url):
        self._url, self._stopping, self.done = url, threading.Event(), Counter()
        self._pool = ThreadPoolExecutor(2)

    def __enter__(self):
        self._clients = [self._pool.submit(self._ask, random.Random(seed)) for seed in range(2)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for client in self._clients:
            client.result()

    def _ask(self, chance):
        while not self._stopping.wait(0.3):
            kind = chance.choice([self.long_prompt, self.structured, self.tgi, self.scored, self.hang_up])
            kind(f"Number {chance.random()} is")
            self.done[kind.__name__] += 1

    def _post(self, path, **body):
        reply = HTTP.post(self._url + path, json=body, timeout=240)
        assert reply.is_success, reply.text
        return reply.json()

    def long_prompt(self, text):
        reply = self._post("/v1/completions", prompt="It rains. " * 120 + text, max_tokens=8, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 8

    def structured(self, text):
        form = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
        messages = [{"role": "user", "content": text}]
        reply = self._post("/v1/chat/completions", messages=messages, response_format=form, max_tokens=200)
        if (choice := reply["choices"][0])["finish_reason"] != "length":
            jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)

    def tgi(self, text):
        reply = self._post("/generate", inputs=text, parameters={"max_new_tokens": 12, "details": True})
        assert reply["details"]["generated_tokens"] == len(reply["details"]["tokens"]) > 0

    def scored(self, text):
        reply = self._post("/v1/completions", prompt=text, max_tokens=6, n=2, logprobs=3, ignore_eos=True)
        assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [6, 6]

    def hang_up(self, text):
        body = {"prompt": text, "max_tokens": 400, "stream": True, "ignore_eos": True}
        with HTTP.stream("POST", f"{self._url}/v1/completions", json=body, timeout=240) as reply:
            assert reply.is_success and "choices" in next(
                s for s in reply.iter_lines() if s.startswith("data")
            )


class Faults:
    """They spare the home node, so that its shard, coordinator and operator live long enough to grow."""

    def __init__(self, resource, uris):
        self.resource, self.uris, self.chance = resource, uris, random.Random(SEED)

    def _victim(self):
        pods = self.resource.pods("shard")
        away = sorted(
            name for name, pod in pods.items() if pod["spec"]["nodeName"] != self.resource.site.home
        )
        name = self.chance.choice(away)
        return name, pods[name]["spec"]["nodeName"]

    def kill(self):
        """A pod is killed only once, since the kubelet waits longer with each restart."""
        (pod, _), before = self._victim(), self.resource.cluster_view()["counters"]["recoveries"]
        staged = pod in self.resource.stages()
        with suppress(CommandFailed):  # the command may die with its container
            self.resource.signal(pod, "SIGKILL")
        until(
            "a recovery",
            lambda: not staged or self.resource.cluster_view()["counters"]["recoveries"] > before,
        )
        self.settle()
        kubectl("delete", "pod", pod, "--ignore-not-found")

    def force_delete(self):
        kubectl("delete", "pod", self._victim()[0], "--grace-period=1")

    def drain(self):
        with self.resource.site.drained(self._victim()[1], self.resource.name):
            pass

    def upgrade(self):
        self.uris.reverse()
        self.resource.apply(model={"uri": self.uris[0]})

    def rotate(self):
        """It goes on through the faults that follow."""
        self.resource.apply(security={"rotation": self.chance.randrange(1 << 30)})

    def settle(self):
        def whole(status):
            listed = {shard["pod"] for shard in status["shards"]}
            return status["readyShards"] == "3/3" and listed == set(self.resource.pods("shard"))

        self.resource.await_ready(whole, seconds=300)


def resident_mib(pod):
    return int(kubectl("exec", pod, "--", "python", "-S", "-c", script("resident.py"))) / 1024


@pytest.mark.timeout(60 * MINUTES + 1200)
def test_no_request_fails_and_no_process_grows(site, create):  # noqa: F811
    uris = [site.upload(converted("135M", kind)) for kind in ("Q8_0", "Q4_0")]
    away = {"key": "metadata.name", "operator": "NotIn", "values": [site.home]}
    terms = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [away]}]}
    }
    template = {"spec": {"shareProcessNamespace": True, "affinity": {"nodeAffinity": terms}}}
    resource = create(
        "soak",
        model={"uri": uris[0]},
        shards=[
            group("home", "800Mi", **site.at_home),
            group("away", "800Mi", count=2, podTemplate=template),
        ],
        cache={"tokens": 2048},
    )
    faults = Faults(resource, uris)
    faults.settle()
    known = reference(resource)
    faults.upgrade()
    faults.settle()
    known |= reference(resource)
    (shard,) = (name for name in resource.pods("shard") if "-home-" in name)
    (coordinator,) = resource.pods("coordinator")
    watched = {"operator": site.leader(), "coordinator": coordinator, "shard": shard}

    kinds = [faults.kill, faults.force_delete, faults.drain, faults.upgrade, faults.rotate]
    caused, samples, start = Counter(), [], time.monotonic()
    with Load(resource, pause=1) as load, OtherClients(resource.url) as others:
        while time.monotonic() - start < 60 * MINUTES:
            for fault in faults.chance.sample(kinds, len(kinds)):
                fault()
                faults.settle()
                load.next_revisions(8)
                caused[fault.__name__] += 1
                samples.append({role: resident_mib(pod) for role, pod in watched.items()})
                figures = ", ".join(f"{role} {mib:.0f}" for role, mib in samples[-1].items())
                print(f"{time.monotonic() - start:5.0f} s  {fault.__name__:12}  MiB: {figures}", flush=True)

    third = len(samples) // 3
    thirds = samples[:third], samples[third:-third], samples[-third:]
    peaks = {role: [round(max(sample[role] for sample in part)) for part in thirds] for role in watched}
    print(f"faults: {dict(caused)}\nanswers: {len(load.answers)} compared, and {dict(others.done)}")
    print(f"peak MiB in each third: {peaks}\ncounters: {resource.cluster_view()['counters']}")
    assert set(load.answers) <= known
    assert not any(
        resource.pods()[pod]["status"]["containerStatuses"][0]["restartCount"] for pod in (shard, coordinator)
    )
    assert all(last <= middle * (1 + TOLERANCE) for _, middle, last in peaks.values())
