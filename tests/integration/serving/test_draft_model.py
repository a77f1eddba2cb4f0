"""A draft model on real shards. The judge is the same model with no speculation."""

import asyncio
import contextlib

import pytest

from layerline.control import model_upgrades
from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline.rpc.clients import describe_shard
from layerline_coordinator.scheduler.step_cost_model import StepCost, StepCostModel
from support.pipelines import coordinating, plan_for, switch
from support.processes import layerline, shard_processes
from support.replicas import replica_over
from support.runtime import served_file
from support.tiny import other_vocabulary, write_tiny_model, write_with_draft

LAYERS, TOKENS = 24, 100
PLAIN, DRAFT_ALONE = EngineOptions(guesses=0), EngineOptions(lookup=False)
GREEDY, SAMPLED = Sampling(top_p=1), Sampling(temperature=1.2, top_p=0.95, seed=3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_with_draft(tmp_path_factory.mktemp("pair"), layers=LAYERS, context=1024)


@pytest.fixture(scope="module")
def location(pair):
    with served_file(*pair) as location:
        yield location


@pytest.fixture(autouse=True)
def slow_trips(monkeypatch):
    """Makes drafting always seem to pay in this process, however busy the machine is."""
    monkeypatch.setattr(StepCostModel, "trip", StepCost(overhead=100, token_seconds=1))


async def answer(coordinator, sampling, halfway=None):
    request = Generation(
        revision=coordinator.served.model.revision,
        tokens=range(200),
        max_tokens=TOKENS,
        ignore_eos=True,
        sampling=sampling,
    )
    tokens = []
    with contextlib.closing(coordinator.submit(request)) as handle:
        while len(tokens) < TOKENS:
            if token := await handle.next():
                tokens.append(token.id)
                if halfway and len(tokens) == TOKENS // 5:
                    halfway()
    return tokens


def accepted(coordinator):
    return coordinator.describe().counters.accepted_tokens


async def drafts_on(shards):
    return [any(held.draft for held in (await describe_shard(shard)).holdings) for shard in shards]


async def test_the_tokens_are_those_of_plain_decoding_wherever_the_draft_is_moved(shards, location):
    async with coordinating(plan_for(location, shards, [0, LAYERS]), shortcuts=PLAIN) as coordinator:
        plain = [await answer(coordinator, sampling) for sampling in (GREEDY, SAMPLED)]
        assert plain[0] != plain[1] and accepted(coordinator) == 0
        for order, cuts, holders in [
            (shards, [0, 12, LAYERS], [False, True, False]),
            (shards[::-1], [0, 5, 9, LAYERS], [True, False, False]),
        ]:
            await switch(coordinator, plan_for(location, order, cuts), shortcuts=DRAFT_ALONE, overlap=True)
            assert (await drafts_on(shards))[: len(cuts) - 1] == holders[: len(cuts) - 1]
            for sampling, expected in zip((GREEDY, SAMPLED), plain, strict=True):
                before = accepted(coordinator)
                assert await answer(coordinator, sampling) == expected
                assert accepted(coordinator) > before + TOKENS // 3
        assert await asyncio.gather(answer(coordinator, GREEDY), answer(coordinator, SAMPLED)) == plain


@pytest.mark.long
async def test_a_stream_and_its_drafting_survive_a_kill_of_the_last_stage(shards, location):
    with shard_processes(1) as ((victim, address),):
        plan, standby = (
            plan_for(location, [shards[0], last], [0, 12, LAYERS]) for last in (address, shards[1])
        )
        async with coordinating(plan, shortcuts=PLAIN) as coordinator:
            plain = await answer(coordinator, SAMPLED)
            await switch(coordinator, plan, standbys=(standby,), shortcuts=DRAFT_ALONE)
            before = []

            def kill():
                victim.kill()
                before.append(accepted(coordinator))

            assert await answer(coordinator, SAMPLED, kill) == plain
            state = coordinator.describe()
            assert (state.plan, state.counters.recoveries) == (standby, 1)
            assert state.counters.recomputed_tokens > 0
            assert 0 < before[0] < accepted(coordinator) - TOKENS // 4


async def test_a_draft_is_added_beside_the_model_and_taken_away_by_a_swap(
    shards, pair, location, monkeypatch
):
    async def text(replica):
        body = {"prompt": "abc", "seed": 1, "max_tokens": TOKENS, "ignore_eos": True}
        return (await replica.http.post("/v1/completions", json=body)).json()["choices"][0]["text"]

    def only(model):
        return lambda report: (
            report.phase == "Ready"
            and {model.revision}
            == {held.revision for shard in report.shards.values() for held in shard.holdings}
        )

    with served_file(pair[0]) as alone:
        async with replica_over(shards[:1]) as replica:
            await replica.converge(alone, shortcuts=DRAFT_ALONE)
            plain = await text(replica)
            await replica.converge(location, only(location), shortcuts=DRAFT_ALONE)
            assert await text(replica) == plain
            assert (await replica.client.describe()).counters.guessed_tokens > 0
            monkeypatch.setattr(model_upgrades, "plan_side_by_side", lambda *_: None)
            await replica.converge(alone, only(alone), shortcuts=DRAFT_ALONE)
            assert (await text(replica), await drafts_on(shards[:1])) == (plain, [False])


def test_a_draft_with_other_token_ids_gets_one_clear_line(shards, pair, tmp_path):
    other = write_tiny_model(tmp_path / "other.gguf", layers=1, edit=other_vocabulary)
    (tmp_path / "c.toml").write_text(f'[[shards]]\nname = "only"\naddress = "{shards[0]}"')
    result = layerline(
        "run", pair[0], "--draft-model", other, "--distributed", tmp_path / "c.toml", "-p", "hi"
    )
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "the draft model: its token 0 is" in result.stderr
