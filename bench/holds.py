"""How long an upgrade keeps new requests waiting, side by side and by a swap, beside what each may cost."""

import argparse
import asyncio
import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

from harness import LAYERLINE, accepts, free_port, post_completion, prompt_of, running, wait_for, workers
from layerline.control import model_upgrades
from layerline.control.desired_state import DesiredState, Member
from layerline.control.loop import ControlLoop
from layerline.planner.candidate import Limits
from layerline.rpc.clients import CoordinatorClient, describe_shard
from layerline.sources.resolve import resolve
from layerline.sources.server.range_server import SourceServer
from layerline.sources.uri import LocalFile

REST_SECONDS = 4
TICK_SECONDS = 0.5  # as the operator's, while it loads


@dataclass
class Answer:
    """When one request was sent and answered, and by which revision."""

    asked: float
    first_token: float
    ended: float
    revision: str

    @property
    def wait(self):
        return self.first_token - self.asked


class Ports:
    """Connects the real control loop to a coordinator process and its shards."""

    def __init__(self, address):
        client = CoordinatorClient(address)
        self.describe_shard, self.describe_coordinator = describe_shard, client.describe
        self.open_model, self.apply, self.close = client.open_model, client.apply, client.close
        self.survey = client.survey_from

    async def save(self, decision):
        pass


@contextlib.contextmanager
def source_of(path):
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        source.model = resolve(LocalFile(path), lambda *_: None)
        yield source.location_of(source.model, "127.0.0.1")


@contextlib.contextmanager
def replica():
    http, control = free_port(), free_port()
    with (
        workers([*LAYERLINE, "shard", "--port"], 2, pinned=False) as shards,
        running(*LAYERLINE, "coordinator", "--port", http, "--control-port", control) as coordinator,
    ):
        wait_for(coordinator, lambda: accepts(control))
        members = tuple(Member(name=address, address=address) for _, address in shards)
        yield f"http://127.0.0.1:{http}", f"127.0.0.1:{control}", members


def keep_asking(url, prompt_tokens, tokens, stop):
    answers = []
    while not stop.is_set():
        asked = time.perf_counter()
        with post_completion(url, prompt_of(prompt_tokens), tokens, stream=True) as events:
            first = next(line for line in events if line.startswith(b"data: "))
            revision = json.loads(first[6:])["system_fingerprint"]
            first_token = time.perf_counter()
            assert events.read().endswith(b"[DONE]\n\n"), "a request failed"
        answers.append(Answer(asked, first_token, time.perf_counter(), revision))
    return answers


async def upgrade(url, control, members, old, new, streams):
    """The probe's answers, the streams' answers, when the upgrade began and ended, and the slowest load."""
    loop, stop = ControlLoop(ports := Ports(control)), threading.Event()

    async def converge(model):
        goal = DesiredState(model=model, sources=(old,), members=members, limits=Limits(context=2048))
        while (report := await loop.tick(goal)).phase != "Ready":
            assert report.phase != "Failed", report.problem
            await asyncio.sleep(TICK_SECONDS)
        return max(state.load_seconds for state in report.shards.values())

    await converge(old)
    with ThreadPoolExecutor(1 + streams) as pool:
        probe = pool.submit(keep_asking, url, 1, 1, stop)
        others = [pool.submit(keep_asking, url, 4, 48 + 5 * index, stop) for index in range(streams)]
        try:
            await asyncio.sleep(REST_SECONDS)
            began = time.perf_counter()
            load = await converge(new)
            ended = time.perf_counter()
            await asyncio.sleep(REST_SECONDS)
        finally:
            stop.set()
    await ports.close()
    return probe.result(), [answer for other in others for answer in other.result()], began, ended, load


def measure(old, new, streams, *, swap):
    no_room = mock.patch.object(model_upgrades, "plan_side_by_side", return_value=None)
    with replica() as parts, no_room if swap else contextlib.nullcontext():
        probes, others, began, ended, load = asyncio.run(upgrade(*parts, old, new, streams))
    before, after = [p for p in probes if p.ended < began], [p for p in probes if p.asked > ended]
    usual = max(median(probe.wait for probe in rest) for rest in (before, after))
    worst = max((p for p in probes if p.ended >= began and p.asked <= ended), key=lambda p: p.wait)
    figures = [usual, worst.wait, max(0, worst.wait - usual)]
    if not swap:
        return [*figures, None, None, 0.1]
    drain = max(0, max(a.ended for a in (*probes, *others) if a.revision == old.revision) - worst.asked)
    return [*figures, drain, load, drain + load + 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--streams", type=int, default=2, help="that run beside the one-token probe")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print("| Upgrade | Usual wait, ms | Longest wait, ms | Held, ms | Drain, ms | Load, ms | Allowed, ms |")
    print("|---|---|---|---|---|---|---|")
    with source_of(options.old) as old, source_of(options.new) as new:
        for _ in range(options.rounds):
            for name, swap in (("side by side", False), ("swap", True)):
                figures = measure(old, new, options.streams, swap=swap)
                cells = ("" if seconds is None else f"{1e3 * seconds:.0f}" for seconds in figures)
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
