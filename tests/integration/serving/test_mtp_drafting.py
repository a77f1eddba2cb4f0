"""An MTP head on real shards. The judge is the same model with no speculation."""

import asyncio
import contextlib

import pytest

from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline.rpc.clients import describe_shard
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision, SpeculationPolicy
from layerline_coordinator.scheduler.step_cost_model import StepCost, StepCostModel
from support.mtp_heads import predictable_gguf
from support.pipelines import coordinating, plan_for, switch
from support.processes import shard_processes
from support.replicas import replica_over
from support.requirements import long
from support.runtime import architecture_of, served_file
from support.tiny_families import tiny_gguf

TOKENS = 60
PLAIN, HEAD_ALONE = EngineOptions(guesses=0), EngineOptions(lookup=False)
GREEDY, SAMPLED = Sampling(top_p=1), Sampling(temperature=1.2, top_p=0.95, seed=3)


@pytest.fixture(autouse=True)
def slow_trips(monkeypatch):
    """Makes drafting always seem to pay in this process, however busy the machine is."""
    monkeypatch.setattr(StepCostModel, "trip", StepCost(overhead=100, token_seconds=1))


async def answer(coordinator, sampling, early=None):
    """Returns each token with its score, which depends on every logit. It awaits `early` after a few."""
    revision = coordinator.served.model.revision
    request = Generation(
        revision=revision,
        tokens=range(3, 90),
        max_tokens=TOKENS,
        ignore_eos=True,
        sampling=sampling,
        alternatives=5,
    )
    tokens = []
    with contextlib.closing(coordinator.submit(request)) as handle:
        while len(tokens) < TOKENS:
            if token := await handle.next():
                tokens.append((token.id, token.score.SerializeToString()))
                if early and len(tokens) == 5:
                    await early()
    return tokens


def accepted(coordinator):
    return coordinator.describe().counters.accepted_tokens


async def heads_on(shards):
    return [any(held.draft for held in (await describe_shard(shard)).holdings) for shard in shards]


@pytest.mark.parametrize("case", [*long("glm4moe", "deepseek4"), "qwen35moe"])
async def test_the_tokens_are_those_of_plain_decoding_wherever_the_head_is_moved(shards, case):
    layers = architecture_of(predictable_gguf(case)).layers
    with served_file(predictable_gguf(case)) as location:
        async with coordinating(plan_for(location, shards, [0, layers]), shortcuts=PLAIN) as coordinator:
            plain = [await answer(coordinator, sampling) for sampling in (GREEDY, SAMPLED)]
            assert (
                plain[0] != plain[1] and accepted(coordinator) == 0 and await heads_on(shards[:1]) == [False]
            )
            for order, cuts in [
                (shards[:1], [0, layers]),
                (shards[:2], [0, 1, layers]),
                (shards[::-1], [0, 1, 2, layers]),
            ]:
                plan = plan_for(location, order, cuts, mtp=True)
                await switch(coordinator, plan, shortcuts=HEAD_ALONE, overlap=True)
                assert await heads_on(order) == [shard == order[-1] for shard in order]
                for sampling, expected in zip((GREEDY, SAMPLED), plain, strict=True):
                    before = accepted(coordinator)
                    assert await answer(coordinator, sampling) == expected
                    assert accepted(coordinator) > before + TOKENS // 2
            assert await asyncio.gather(*(answer(coordinator, s) for s in (GREEDY, SAMPLED) * 3)) == plain * 3
            assert coordinator.describe().counters.cached_tokens > 0


async def test_a_random_head_proposes_the_same_from_cached_pages_that_have_moved(shards, monkeypatch):
    drafts, ask = [], SpeculationDecision([], 1, needs_history=False)
    monkeypatch.setattr(SpeculationPolicy, "decide", lambda _, sequences, *__: dict.fromkeys(sequences, ask))
    monkeypatch.setattr(SpeculationPolicy, "record", lambda _, sample: drafts.extend(sample.draft))
    with served_file(tiny_gguf("glm4moe")) as location:
        async with coordinating(plan_for(location, shards, [0, 3], mtp=True)) as coordinator:
            first = await answer(coordinator, GREEDY)
            await switch(coordinator, plan_for(location, shards, [0, 2, 3], mtp=True), overlap=True)
            assert await answer(coordinator, GREEDY) == first
            assert coordinator.describe().counters.cached_tokens == 80
    assert drafts[: TOKENS - 1] == drafts[TOKENS - 1 :] and len(set(drafts)) > 5


@pytest.mark.long
@pytest.mark.parametrize("case", ["glm4moe", "qwen35moe"])
async def test_a_stream_and_its_drafting_survive_a_kill_of_the_last_stage(shards, case):
    cuts = [0, 1, architecture_of(predictable_gguf(case)).layers]
    with served_file(predictable_gguf(case)) as location, shard_processes(1) as ((victim, address),):
        plan, standby = (
            plan_for(location, [shards[0], last], cuts, mtp=True) for last in (address, shards[1])
        )
        async with coordinating(plan, shortcuts=PLAIN) as coordinator:
            plain, before = await answer(coordinator, SAMPLED), []
            await switch(coordinator, plan, standbys=(standby,), shortcuts=HEAD_ALONE)

            async def kill():
                victim.kill()
                before.append(accepted(coordinator))

            assert await answer(coordinator, SAMPLED, kill) == plain
            assert coordinator.describe().plan == standby
            assert 0 < before[0] < accepted(coordinator) - TOKENS // 4


async def test_the_head_drafts_by_default_and_goes_with_speculation_or_tensor_parallelism(shards):
    async def completed(replica):
        body = {"prompt": "The river", "seed": 1, "max_tokens": TOKENS, "ignore_eos": True}
        before = (await replica.client.describe()).counters.accepted_tokens
        text = (await replica.http.post("/v1/completions", json=body)).json()["choices"][0]["text"]
        return text, (await replica.client.describe()).counters.accepted_tokens - before

    def ready(*, mtp, model):
        return lambda report: (
            report.phase == "Ready" and (report.plan.model, report.plan.sizing.mtp) == (model, mtp)
        )

    with served_file(predictable_gguf("glm4moe")) as location:
        async with replica_over(shards[:2]) as replica:
            report = await replica.converge(location, shortcuts=HEAD_ALONE)
            assert report.plan.sizing.mtp and not report.notes and sum(await heads_on(shards[:2])) == 1
            text, num_accepted = await completed(replica)
            assert num_accepted > 0

            report = await replica.converge(location, ready(mtp=False, model=location), shortcuts=PLAIN)
            assert not report.notes and not any(await heads_on(shards[:2]))
            assert await completed(replica) == (text, 0)

            split = location.model_copy(
                update={"options": location.options.model_copy(update={"tensor_parallel": 2})}
            )
            report = await replica.converge(split, ready(mtp=False, model=split), shortcuts=HEAD_ALONE)
            assert "tensor parallelism" in report.notes[0] and (await completed(replica))[1] == 0
