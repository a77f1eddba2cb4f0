"""One operator, many InferenceClusters: time to Ready, memory, and what it does at rest.

The operator, etcd and the API server are real, and the pods are stand-ins. A missed target exits with 1.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from harness import LAYERLINE, cpu_seconds, free_ports, running
from layerline.protocol.plan import MAX_SHARDS
from layerline.spec.cluster import GROUP, KIND, PLURAL, VERSION
from operator_scale_api_server import api_server
from operator_scale_kubelet import Kubelet

TESTBED = Path(os.environ.get("TESTBED", Path.home() / ".cache/layerline/testbed"))
MOST_MIB = 300
PATIENCE_SECONDS = 600
READS = ("get", "list", "watch")
# By the start of a resource's name: whose call never returns.
HANGS = {
    "shards": ("shard", "Describe"),
    "coordinator": ("coordinator", "Describe"),
    "model": ("coordinator", "OpenModel"),
    "source": ("source", "Status"),
}
LARGE = "large"


class Site:
    """A namespace with an operator of its own."""

    def __init__(self, api, namespace):
        self.api, self.namespace = api, namespace
        self.path = f"/apis/{GROUP}/{VERSION}/namespaces/{namespace}/{PLURAL}"
        self.ready_at = {}
        self.held = set()  # the resources that have had a call held up
        self.may_plan = asyncio.Event()
        self._operator = self._metrics_port = None

    async def gate(self, resource, role, method):
        if HANGS.get(resource.partition("-")[0]) == (role, method):
            self.held.add(resource)
            await asyncio.Event().wait()
        if resource == LARGE and method == "OpenModel":
            self.held.add(resource)
            await self.may_plan.wait()

    async def watch(self):
        async for _, resource in self.api.watch(self.path):
            conditions = resource.get("status", {}).get("conditions", ())
            if any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions):
                self.ready_at.setdefault(resource["metadata"]["name"], time.monotonic())

    @contextlib.asynccontextmanager
    async def operator(self):
        health_port, self._metrics_port = free_ports(2)
        flags = [f"--namespace={self.namespace}", "--operator-image=stand-in", "--shard-image=stand-in"]
        flags += [f"--health-port={health_port}", f"--metrics-port={self._metrics_port}"]
        env = {key: value for key, value in os.environ.items() if not key.startswith("KUBERNETES_")}
        env["KUBECONFIG"] = str(self.api.kubeconfig)
        with running(*LAYERLINE, "operator", *flags, env=env) as self._operator:
            await self.until(
                lambda: b"leading" in self._log() and b"Initial authentication has" in self._log()
            )
            yield
            self._operator.terminate()  # so that it gives up its Lease
            await asyncio.to_thread(self._operator.wait, 60)

    async def until(self, check):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not check():
            if self._operator.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the operator has stopped or is stuck:\n{self._log()[-3000:].decode()}")
            await asyncio.sleep(0.05)

    async def create(self, name, shards=2):
        group = {"name": "all", "count": shards, "resources": {"limits": {"memory": "32Gi"}}}
        spec = {"model": {"uri": "hf://stand/in"}, "shards": [group]}
        body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": name}, "spec": spec}
        await self.api.call("POST", self.path, body)

    async def bring_up(self, count, title):
        """Creates them all at once, and returns the seconds until the last is Ready."""
        names = [f"plain-{number}" for number in range(count)]
        parties = [psutil.Process(self._operator.pid)], self.api.processes, [psutil.Process()]
        start, before = time.monotonic(), list(map(cpu_seconds, parties))
        await asyncio.gather(*map(self.create, names))
        await self.until(lambda: all(name in self.ready_at for name in names))
        times = [self.ready_at[name] - start for name in names]
        used = [cpu_seconds(party) - earlier for party, earlier in zip(parties, before, strict=True)]
        figures = " | ".join(f"{seconds:.1f}" for seconds in (statistics.median(times), max(times), *used))
        print(f"| {title} | {figures} | {self.peak_mib():.0f} |", flush=True)
        return max(times)

    async def passes(self):
        async with aiohttp.request("GET", f"http://127.0.0.1:{self._metrics_port}/metrics") as reply:
            return sum(map(float, re.findall(r"\nlayerline_reconciles_total\S* (\S+)", await reply.text())))

    def cpu_seconds(self):
        return cpu_seconds([psutil.Process(self._operator.pid)])

    def peak_mib(self):
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._operator.pid}/status").read_text())[1])
            / 1024
        )

    def _log(self):
        log = self._operator.log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0)


@contextlib.asynccontextmanager
async def site_in(api, namespace):
    await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    site = Site(api, namespace)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(site.watch()), group.create_task(Kubelet(api, namespace, site.gate).run())]
        yield site
        for task in tasks:
            task.cancel()


async def alone(api, count):
    async with site_in(api, "alone") as site, site.operator():
        return await site.bring_up(count, count)


async def beside_hanging(api, count):
    names = [f"{kind}-{number}" for kind in HANGS for number in range(2)]
    async with site_in(api, "hanging") as site, site.operator():
        await asyncio.gather(*map(site.create, names))
        await site.until(lambda: site.held.issuperset(names))
        await site.bring_up(count, f"{count}, beside {len(names)} that hang")


async def beside_planning(api, count):
    async with site_in(api, "planning") as site, site.operator():
        await site.create(LARGE, MAX_SHARDS)
        await site.until(lambda: LARGE in site.held)
        site.may_plan.set()
        await site.bring_up(count, f"{count}, beside one that plans for {MAX_SHARDS} shards")
        await site.until(lambda: LARGE in site.ready_at)


async def many(api, count, seconds):
    """Returns the time to Ready, the peak of memory, and the writes at rest other than the Lease's."""
    async with site_in(api, "many") as site:
        async with site.operator():
            took = await site.bring_up(count, count)
            writes = await at_rest(site, count, seconds)
            peak = site.peak_mib()
        again, more = await restart(site, count)
    return took, max(peak, again), [kind for kind in writes | more if not kind.endswith(" leases")]


async def at_rest(site, count, seconds):
    await asyncio.sleep(3)  # the last Events follow the status
    start, used, passes = time.monotonic(), site.cpu_seconds(), await site.passes()
    with site.api.auditing() as requests:
        await asyncio.sleep(seconds)
    spent, used, passes = time.monotonic() - start, site.cpu_seconds() - used, await site.passes() - passes
    reads = sum(number for (verb, _), number in requests.items() if verb in READS)
    print(f"\n{count} at rest for {spent:.0f} s: {used / spent:.0%} of a core, {site.peak_mib():.0f} MiB")
    print(f"  {passes / spent:.0f} passes a second of {1000 * used / passes:.1f} ms of CPU each")
    print(f"  {reads / spent:.0f} reads a second; writes: {_writes(requests)}", flush=True)
    return _writes(requests)


async def restart(site, count):
    """Returns the memory and the writes of a new operator, which reads every child again."""
    with site.api.auditing() as requests:
        async with site.operator():
            start = time.monotonic()
            while await site.passes() < 2 * count:
                await asyncio.sleep(0.5)
            spent, peak = time.monotonic() - start, site.peak_mib()
    print(f"Restarted: {2 * count} passes in {spent:.1f} s, {peak:.0f} MiB; writes: {_writes(requests)}")
    return peak, _writes(requests)


def _writes(requests):
    return {f"{verb} {kind}": number for (verb, kind), number in requests.items() if verb not in READS}


async def main(options):
    with tempfile.TemporaryDirectory() as folder:
        async with api_server(options.programs, Path(folder)) as api:
            print("| Resources | Median to Ready, s | Last, s | CPU, s: operator | API | stand-ins | MiB |")
            print("|---|---|---|---|---|---|---|")
            await beside_hanging(api, options.few)
            await beside_planning(api, options.few)
            few = await alone(api, options.few)  # not first, when a cold API server would flatter the growth
            took, peak, writes = await many(api, options.many, options.rest)
    growth, allowed = took / few, options.many / options.few
    targets = {
        f"{allowed:g} times the resources take {growth:.1f} times as long": growth <= allowed,
        f"{peak:.0f} MiB of {MOST_MIB}": peak < MOST_MIB,
        "no writes at rest or at a restart but the Lease's": not writes,
    }
    print(*(f"\n{'met' if met else 'MISSED'}: {target}" for target, met in targets.items()), sep="")
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", type=Path, default=TESTBED / "env/bin", help="has etcd and kube-apiserver"
    )
    parser.add_argument("--few", type=int, default=20)
    parser.add_argument("--many", type=int, default=200)
    parser.add_argument("--rest", type=float, default=20, help="for how many seconds")
    options = parser.parse_args()
    if not (options.programs / "kube-apiserver").exists():
        sys.exit(f"no kube-apiserver in {options.programs}; `tests/e2e/run.sh --prepare` fetches it")
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(100_000)  # or collecting among hundreds of servers takes the operator's cores
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    sys.exit(not uvloop.run(main(options)))
