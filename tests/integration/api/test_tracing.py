"""What a collector receives, from real shards."""

import asyncio
import contextlib
import os
import secrets
from dataclasses import dataclass

import grpc
import httpx
import pytest

from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import Routing, Successor
from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.rpc.channels import listen
from layerline_coordinator.server.control_service import ControlService
from layerline_coordinator.server.http_server import bind, serving_http
from layerline_coordinator.serving.coordinator import Coordinator
from support.collector import collecting
from support.pipelines import in_tp_groups, plan_for, switch, unfinished
from support.processes import eventually, free_port, serving, shard_processes, started
from support.runtime import served_file

BODY = {"prompt": "abc", "max_tokens": 20, "ignore_eos": True}


class Caller:
    """A client with a span of its own."""

    def __init__(self, flags="01"):
        self.trace, self.id = secrets.token_hex(16), secrets.token_hex(8)
        self.headers = {"traceparent": f"00-{self.trace}-{self.id}-{flags}"}


def shards_under(collector, phase):
    names = ("layerline.shard", "layerline.layer_start", "layerline.layer_end")
    return [tuple(span.attributes[name] for name in names) for span in collector.under(phase.id)]


def names_under(collector, span):
    return [child.name for child in collector.under(span.id)]


def test_one_trace_has_spans_from_all_shards_and_nothing_that_was_said(tiny_model, shards, tmp_path):
    cuts = [(f"shard-{i}", 2 * i, 2 * i + 2) for i in range(3)]
    tables = [
        f'[[shards]]\nname = "{name}"\naddress = "{address}"\nlayer_start = {start}\nlayer_end = {end}\n'
        for (name, start, end), address in zip(cuts, shards, strict=True)
    ]
    (tmp_path / "c.toml").write_text("".join(tables))
    (tmp_path / "keys").write_text("hush-key")
    flags = "--distributed", tmp_path / "c.toml", "--api-keys", tmp_path / "keys"
    key, prompt = {"authorization": "Bearer hush-key"}, "hush-prompt " * 40
    body = BODY | {"prompt": prompt, "max_tokens": 60, "logit_bias": {"80": 100}, "n": 2}
    caller, refused, lost, stranger, unsampled = Caller(), Caller(), Caller(), Caller(), Caller("00")
    with collecting() as collector:
        own = {"OTEL_SERVICE_NAME": "smol", "OTEL_RESOURCE_ATTRIBUTES": "team=blue"}
        with serving(tiny_model, *flags, env=os.environ | collector.environment | own) as server:

            def post(headers, path="/v1/completions", **changes):
                return server.post(path, json=body | changes, headers=headers)

            assert post(stranger.headers).status_code == 401
            assert post(key | unsampled.headers).status_code == 200
            assert server.get("/health").status_code == 200
            assert post(key | lost.headers, "/hush-path").status_code == 404
            refusal = post(key | refused.headers, logit_bias={"987654321": 1})
            assert "987654321" in refusal.text
            answer = post(key | caller.headers, prompt="!" + prompt).json()
            root = collector.only_child(caller.id)

    assert {span.trace for span in collector.spans} == {caller.trace, refused.trace, lost.trace}
    assert (root.name, root.trace, root.failed) == ("POST /v1/completions", caller.trace, False)
    assert (root.resource["service.name"], root.resource["team"]) == ("smol", "blue")
    expected = {
        "http.response.status_code": 200,
        "layerline.outcome": "finished",
        "gen_ai.response.model": answer["model"],
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.usage.input_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 120,
    }
    assert root.attributes.items() >= expected.items()
    assert names_under(collector, root) == ["prepare", "queue", "prefill", "decode"]
    *_, queue, prefill, decode = collector.under(root.id)
    assert queue.end <= prefill.start
    assert prefill.attributes["layerline.tokens"] > len(prompt) and prefill.attributes["layerline.steps"] > 1
    assert decode.attributes["layerline.tokens"] >= 2 * 59
    for phase in (prefill, decode):
        assert shards_under(collector, phase) == cuts
        for span in collector.under(phase.id):
            assert root.start < phase.start <= span.start < span.end <= phase.end < root.end

    bad = collector.only_child(refused.id)
    assert (bad.attributes["error.type"], bad.failed) == ("InvalidRequest", False)
    assert collector.only_child(lost.id).name == "POST"
    sent = b"".join(collector.bodies)
    assert not any(text.encode() in sent for text in ("hush", "987654321", answer["choices"][0]["text"][:8]))


def test_a_silent_collector_holds_up_no_request_and_no_exit():
    port = free_port()
    flags = "--host", "127.0.0.1", "--port", port, "--control-port", free_port()
    with collecting(silent=True) as collector:
        environment = os.environ | collector.environment | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        with started("coordinator", *flags, env=environment) as process:
            eventually(lambda: "listening on" in process.log())
            for _ in range(3):
                reply = httpx.post(
                    f"http://127.0.0.1:{port}/v1/completions", json=BODY, timeout=60, trust_env=False
                )
                assert reply.status_code == 503
                eventually(lambda: collector.bodies)
            process.terminate()
            assert process.wait(25) == 0  # the SDK alone would wait for 30 s
            assert "Traceback" not in process.log()
    assert [span.failed for span in collector.spans] == [True]


@pytest.fixture(scope="module")
def location(tiny_model):
    with served_file(tiny_model) as location:
        yield location


@dataclass
class Replica:
    coordinator: Coordinator
    http: httpx.AsyncClient
    address: str

    async def post(self, headers=None, **changes):
        return await self.http.post("/v1/completions", json=BODY | changes, headers=headers)

    @contextlib.asynccontextmanager
    async def in_mid_stream(self, caller):
        """Yields a list, which afterwards holds the stream's lines."""
        async with contextlib.AsyncExitStack() as stack:
            with unfinished(self.coordinator):
                stream = self.http.stream(
                    "POST", "/v1/completions", json=BODY | {"stream": True}, headers=caller.headers
                )
                reply, lines = await stack.enter_async_context(stream), []
                (sequence,) = self.coordinator.served.engine.handles
                await until(lambda: len(sequence.tokens) == sequence.max_length - 1)
                yield lines
            lines += [line async for line in reply.aiter_lines() if line]


@contextlib.asynccontextmanager
async def replica(plan=None, **options):
    coordinator, control, listener = Coordinator(), grpc.aio.server(), bind("127.0.0.1", 0)
    services.add_CoordinatorServicer_to_server(ControlService(coordinator), control)
    address, url = (
        f"127.0.0.1:{listen(control, '127.0.0.1', 0)}",
        f"http://127.0.0.1:{listener.getsockname()[1]}",
    )
    await control.start()
    try:
        async with (
            serving_http(coordinator, listener),
            httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http,
        ):
            if plan:
                # With no draft tokens, `unfinished` cannot be leapt over.
                await switch(coordinator, plan, shortcuts=EngineOptions(guesses=0), **options)
            yield Replica(coordinator, http, address)
    finally:
        await control.stop(0)


async def until(check):
    async with asyncio.timeout(90):
        while not check():
            await asyncio.sleep(0.01)


async def test_a_recovery_shows_as_a_hold_and_a_rebuild_on_the_new_pipeline(location, shards, collector):
    with shard_processes(1) as ((victim, address),):
        plan, standby = (
            plan_for(location, [address, shards[0]], [0, 2, 6]),
            plan_for(location, shards, [0, 6]),
        )
        caller = Caller()
        async with replica(plan, standbys=(standby,)) as one:
            async with one.in_mid_stream(caller) as lines:
                victim.kill()
                await until(lambda: one.coordinator.served.supervisor.runs(standby))
            root = await asyncio.to_thread(collector.only_child, caller.id)
    assert lines[-1] == "data: [DONE]" and not root.failed
    assert names_under(collector, root)[2:] == ["prefill", "decode", "hold", "rebuild", "decode"]
    *_, before, hold, rebuild, after = collector.under(root.id)
    assert hold.attributes == {"layerline.reason": "ShardLost"}
    assert before.end <= hold.start < hold.end <= rebuild.start
    assert before.attributes["layerline.epoch"] < after.attributes["layerline.epoch"]
    assert shards_under(collector, before) == [(address, 0, 2), (shards[0], 2, 6)]
    assert shards_under(collector, rebuild) == shards_under(collector, after) == [(shards[0], 0, 6)]


async def test_a_move_shows_as_one_hold(location, shards, collector):
    caller = Caller()
    async with replica(plan_for(location, shards, [0, 2, 6])) as one:
        async with one.in_mid_stream(caller):
            await switch(one.coordinator, plan_for(location, shards, [0, 4, 6]), overlap=True)
        root = await asyncio.to_thread(collector.only_child, caller.id)
    assert names_under(collector, root)[3:] == ["decode", "hold", "decode"]
    *_, hold, after = collector.under(root.id)
    assert hold.attributes == {"layerline.reason": "Switching"} and hold.end <= after.start
    assert names_under(collector, after) == ["layers 0-3", "layers 4-5"]


async def test_a_stream_that_fails_after_its_status_is_an_error(location, shards, collector):
    caller = Caller()
    async with replica(plan_for(location, shards, [0, 6])) as one:
        async with one.in_mid_stream(caller):
            one.coordinator.served.engine.fail_all(LayerlineError("StepFailed", "hush"))
        root = await asyncio.to_thread(collector.only_child, caller.id)
    assert root.failed and root.attributes["http.response.status_code"] == 200
    assert (root.attributes["error.type"], root.attributes["layerline.outcome"]) == ("StepFailed", "failed")
    assert b"hush" not in b"".join(collector.bodies)


async def test_a_forwarded_request_is_one_trace_with_every_rank_of_a_tp_group(
    location, shards, collector, monkeypatch
):
    async with replica() as first:
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")  # so it only follows the first
        async with replica(plan_for(*in_tp_groups(location, shards), [0, 6])) as second:
            first.coordinator.traffic.route(Routing(fallbacks=(second.address,)))
            assert (await second.post()).status_code == 200
            assert (await first.post({"traceparent": "nonsense"})).status_code == 200
            outer = await asyncio.to_thread(collector.only_child, "")
            inner = await asyncio.to_thread(collector.only_child, outer.id)
    assert outer.name == inner.name == "POST /v1/completions"
    assert {span.trace for span in collector.spans} == {outer.trace}
    assert shards_under(collector, collector.under(inner.id)[-1]) == [(shard, 0, 6) for shard in shards[:2]]


async def test_a_successor_goes_on_in_the_same_trace(location, shards, collector):
    caller = Caller()
    async with (
        replica(plan_for(location, shards, [0, 6])) as first,
        replica(plan_for(location, shards[1:], [0, 2, 6])) as second,
    ):
        async with first.in_mid_stream(caller) as lines:
            await first.coordinator.hand_over(Successor(address=second.address))
        root = await asyncio.to_thread(collector.only_child, caller.id)
        await until(lambda: "continue" in names_under(collector, root))
    assert lines[-1] == "data: [DONE]"
    hold, continued = (next(s for s in collector.under(root.id) if s.name == n) for n in ("hold", "continue"))
    assert hold.attributes == {"layerline.reason": "Stopping"}
    assert shards_under(collector, collector.under(continued.id)[-1]) == [
        (shards[1], 0, 2),
        (shards[2], 2, 6),
    ]


async def test_what_is_unsent_goes_out_at_the_end(collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    async with replica() as one:
        await one.post()
        assert not collector.bodies
    assert collector.only_child("").attributes["error.type"] == "Unavailable"
