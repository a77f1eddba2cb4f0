"""Upgrades, routing and sleep, through HTTP, with real coordinator and shard processes."""

import asyncio
import contextlib
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from layerline.control import model_upgrades
from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import Routing, Successor, TrafficShare
from layerline.protocol.directive import Check, UpgradePolicy
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline_coordinator.server.control_service import ControlService
from support.pipelines import coordinating, plan_for
from support.processes import free_port, shard_processes
from support.replicas import replica_over
from support.runtime import served_file
from support.tiny import write_tiny_model

SEEDS = 4


def other_template(writer, _):
    del writer.kv_data[0]["tokenizer.chat_template"]
    writer.add_chat_template("{{ messages[-1].content }}?")
    writer.add_sampling_top_k(1)


def not_finite(_, tensors):
    tensors["blk.1.ffn_norm.weight"][0] = np.nan


def zeroed(_, tensors):
    tensors["output_norm.weight"][:] = 0


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revisions")
    kinds = {
        "old": {},
        "new": {"seed": 1, "layers": 6, "hidden": 128, "edit": other_template},
        "not_finite": {"edit": not_finite},
        "zeroed": {"edit": zeroed},
    }
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(served_file(write_tiny_model(folder / f"{name}.gguf", **options)))
            for name, options in kinds.items()
        }


@pytest.fixture(params=["side by side", "swap"])
def side_by_side(request, monkeypatch):
    if request.param == "swap":
        monkeypatch.setattr(model_upgrades, "plan_side_by_side", lambda *_: None)
    return request.param != "swap"


async def chat(replica, seed=0, tokens=24):
    """The revision, the text and the prompt's length, from a stream."""
    body = {"messages": [{"role": "user", "content": "hello"}], "seed": seed, "max_tokens": tokens}
    body["n"] = 1 + seed % 2 * 2
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    response = await replica.http.post("/v1/chat/completions", json=body)
    assert response.text.endswith("data: [DONE]\n\n"), response.text
    *chunks, last = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    (revision,) = {chunk["system_fingerprint"] for chunk in (*chunks, last)}
    choices = sorted((chunk["choices"][0] for chunk in chunks), key=lambda choice: choice["index"])
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return revision, text, last["usage"]["prompt_tokens"]


async def answers_at_rest(replica):
    return {(seed, *await chat(replica, seed)) for seed in range(SEEDS)}


@contextlib.asynccontextmanager
async def load_on(replica):
    answers, stop = set(), asyncio.Event()

    async def client(seed):
        while not stop.is_set():
            answers.add((seed, *await chat(replica, seed)))
        answers.add((seed, *await chat(replica, seed)))

    async with asyncio.TaskGroup() as clients:
        for seed in range(SEEDS):
            clients.create_task(client(seed))
        # An upgrade of so small a model may begin before a client has connected.
        while len(answers) < SEEDS:
            await asyncio.sleep(0.01)
        yield answers
        stop.set()


async def test_every_answer_is_wholly_that_of_the_revision_it_names(shards, models, side_by_side):
    async with replica_over(shards[:2]) as replica:
        await replica.converge(models["old"])
        old = await answers_at_rest(replica)
        async with load_on(replica) as answers:
            report = await replica.converge(models["new"])
        assert (report.phase, report.plan.model) == ("Ready", models["new"])
        new = await answers_at_rest(replica)
        assert answers == old | new
        # Only the new file's sampling defaults make the seed count for nothing.
        assert [len({text for seed, _, text, _ in each if seed in (0, 2)}) for each in (old, new)] == [2, 1]
        assert {answer[1::2] for answer in new} == {(models["new"].revision, len("hello?"))}
        assert {r.upgrading.side_by_side for r in replica.reports if r.upgrading} == {side_by_side}
        report = await replica.converge(
            models["new"],
            lambda r: {h.revision for s in r.shards.values() for h in s.holdings} == {models["new"].revision},
        )
        assert report.serving


@pytest.mark.parametrize(
    "side_by_side", [pytest.param("side by side", marks=pytest.mark.long), "swap"], indirect=True
)
async def test_a_model_that_fails_its_check_is_rolled_back(shards, models, side_by_side):
    picky = UpgradePolicy(check=Check(prompt="2+2", expect="four"))
    failures = [("not_finite", "not finite"), ("zeroed", "equally likely"), ("new", "lacks 'four'")]
    async with replica_over(shards[:2]) as replica:
        await replica.converge(models["old"])
        old = await answers_at_rest(replica)
        async with load_on(replica) as answers:
            for name, why in failures:
                report = await replica.converge(
                    models[name], lambda r: r.rejection and not r.busy, upgrades=picky
                )
                assert report.rejection.reason == "CheckFailed" and why in report.rejection.message
        assert answers == old
        await replica.client.check(Check())
        with pytest.raises(LayerlineError, match="lacks 'four'"):
            await replica.client.check(picky.check)


async def test_a_sleeping_replica_holds_a_request_until_it_is_woken(shards, models):
    async with replica_over(shards[:2]) as replica:
        await replica.converge(models["old"])
        expected = await chat(replica)
        await replica.converge(models["old"], lambda r: r.asleep, asleep=True)
        report = await replica.converge(models["old"], asleep=True)
        assert not any(state.holdings for state in report.shards.values())
        assert (await replica.http.get("/health")).status_code == 200
        assert (await replica.client.describe()).idle_seconds > 0
        asking = asyncio.create_task(chat(replica))
        while not (state := await replica.client.describe()).requests:
            await asyncio.sleep(0.01)
        assert (state.idle_seconds, asking.done()) == (0, False)
        await replica.converge(models["old"])
        assert await asking == expected


async def test_requests_pass_between_replicas_of_different_models(shards, models):
    async def revisions(replica, requests):
        return Counter([(await chat(replica, tokens=2))[0] for _ in range(requests)])

    async def until_requests(replica, wanted):
        while (await replica.client.describe()).requests != wanted:
            await asyncio.sleep(0.01)

    old, new = models["old"].revision, models["new"].revision
    async with replica_over(shards[:1]) as stable, replica_over(shards[1:2]) as canary:
        await stable.converge(models["old"])
        await canary.client.route(Routing(fallbacks=[stable.address]))
        assert await chat(canary) == await chat(stable)  # it has no model yet
        await canary.converge(models["new"])
        direct = await chat(canary)
        assert direct[0] == new

        await stable.client.route(Routing(shares=[TrafficShare(address=canary.address, percent=30)]))
        await canary.client.route(Routing(shares=[TrafficShare(address=stable.address, percent=70)]))
        assert await revisions(stable, 10) == await revisions(canary, 10) == {new: 3, old: 7}

        await stable.client.route(Routing(open=False, fallbacks=[f"127.0.0.1:{free_port()}", canary.address]))
        assert await chat(stable) == await chat(stable) == direct
        refused = await stable.http.post("/v1/completions", json={"prompt": ""})
        assert (refused.status_code, refused.headers["connection"]) == (400, "close")
        assert refused.json()["error"]["message"] == "the prompt is empty"

        await canary.converge(models["new"], lambda r: r.asleep, asleep=True)
        hanging_up = asyncio.create_task(chat(stable))
        await until_requests(canary, 1)
        hanging_up.cancel()
        await until_requests(canary, 0)
        await until_requests(stable, 0)

        canary.process.kill()
        assert await revisions(stable, 1) == {old: 1}


async def test_a_predecessor_passes_requests_on_after_its_successor_has_upgraded(shards, models):
    async with replica_over(shards[:2]) as first, replica_over(shards[:2]) as second:
        await first.converge(models["old"])
        await second.client.apply((await first.client.describe()).directive)
        await first.client.hand_over(Successor(address=second.address))
        await second.converge(models["old"])
        await second.converge(models["new"])
        assert await chat(first) == await chat(second)


async def test_a_queued_request_of_the_first_release_is_finished_by_a_successor_that_upgrades(shards, models):
    """That release hands such a request over without `begun`."""
    async with coordinating(plan_for(models["old"], shards, [0, 4], context=512)) as successor:
        successor.served.supervisor.hold(True)  # An upgrade does this to the old model.
        request = Generation(revision=models["old"].revision, tokens=[1, 2], max_tokens=3, ignore_eos=True)
        without_tls = SimpleNamespace(auth_context=lambda: {"transport_security_type": [b"insecure"]})
        async with asyncio.timeout(60):
            generated = [token async for token in ControlService(successor).Continue(request, without_tls)]
    assert [token.finish_reason for token in generated] == ["", "", "length"]


@pytest.mark.long
async def test_a_shard_gives_back_the_memory_of_every_model_that_it_has_left(tmp_path):
    def anonymous_memory(process):
        memory = psutil.Process(process.pid).memory_info()
        return memory.rss - memory.shared

    def holds_only(location):
        return lambda report: (
            report.phase == "Ready"
            and {holding.revision for state in report.shards.values() for holding in state.holdings}
            == {location.revision}
        )

    paths = [write_tiny_model(tmp_path / f"{seed}.gguf", seed=seed, hidden=2048) for seed in range(2)]
    with (
        served_file(paths[0]) as one,
        served_file(paths[1]) as other,
        shard_processes(2, cold=True) as shards,
    ):
        async with replica_over([address for _, address in shards]) as replica:
            used = []
            for location in [one, other] * 3:
                await replica.converge(location, holds_only(location))
                await chat(replica)
                used.append([anonymous_memory(process) for process, _ in shards])
    growth, share = np.subtract(used[2:], used[1]), paths[0].stat().st_size / 2
    assert growth.max() < share / 2
