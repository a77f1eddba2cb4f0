"""Tensor parallelism on real shards. Each architecture's cut is in test_architectures.py."""

import asyncio
import signal

import numpy as np
import pytest

from layerline_shard.backends.cpu.backend import NativeBackend
from support import models
from support.pipelines import coordinating, generate, in_tp_groups, plan_for, switch, unfinished
from support.processes import eventually, layerline, serving, shard_processes
from support.runtime import all_logits, load_whole, served_file
from support.streams import four_streams, process_of, text_of
from support.tiny import write_with_draft

PROMPTS = [np.random.default_rng(i).integers(3, 250, n).tolist() for i, n in enumerate([70, 1, 16, 33])]


@pytest.fixture(scope="module")
def four(shards):
    with shard_processes(1) as ((_, address),):
        yield [*shards, address]


def all_at_once(coordinator, count, streams=None):
    streams = streams or [None] * len(PROMPTS)
    return asyncio.gather(*(generate(coordinator, p, count, i, streams[i]) for i, p in enumerate(PROMPTS)))


def error(answer, path, prompt):
    """The spread of the differences from the unsplit model's logits, over the spread of those."""
    tokens, logits = zip(*answer, strict=True)
    unsplit = all_logits(load_whole(path, NativeBackend()), [*prompt, *tokens[:-1]])[-len(tokens) :]
    return np.std(np.frombuffer(b"".join(logits), np.float32) - unsplit.ravel()) / np.std(unsplit)


async def test_at_one_degree_there_is_one_answer(four, tiny_model):
    with served_file(tiny_model) as location:
        location, groups = in_tp_groups(location, four)
        async with coordinating(plan_for(location, groups, [0, 6])) as coordinator:
            alone = [await generate(coordinator, prompt, 8, seed) for seed, prompt in enumerate(PROMPTS)]
            for order, cuts, threads, step_tokens in [
                (four, [0, 2, 6], 1, 7),
                (four[::-1], [0, 5, 6], 2, 256),  # every shard changes its rank
                (four[1:], [0, 6], 1, 33),
            ]:
                groups = in_tp_groups(location, order)[1]
                await switch(
                    coordinator, plan_for(location, groups, cuts, threads=threads, step_tokens=step_tokens)
                )
                assert await all_at_once(coordinator, 8) == alone, cuts
    assert error(alone[0], tiny_model, PROMPTS[0]) < 0.03


@pytest.mark.long
async def test_three_ranks_each_hold_a_third_of_real_weights_and_agree_with_one():
    async def run(location, stages):
        async with coordinating(plan_for(location, stages, [0, 30], pages=1024)) as coordinator:
            answer = await generate(coordinator, PROMPTS[0], 8)
            monitor, stages = coordinator.served.supervisor.monitor, coordinator.describe().plan.stages
            await monitor.refresh(stages)
            return answer, max(state.memory.held for state in monitor.states_of(stages))

    path = models.converted("135M", "F16")
    # New processes, since what earlier models left in a heap counts as held.
    with served_file(path) as location, shard_processes(3) as started:
        shards = [address for _, address in started]
        answer, part = await run(*in_tp_groups(location, shards, 3))
        _, whole = await run(location, shards)
    assert error(answer, path, PROMPTS[0]) < 0.001
    assert part < 0.5 * whole


@pytest.mark.long
async def test_a_move_copies_each_ranks_pages_to_the_same_rank(four, tiny_model):
    with served_file(tiny_model) as location:
        location, groups = in_tp_groups(location, four)
        async with coordinating(plan_for(location, groups, [0, 2, 6])) as coordinator:
            quiet, streams = await all_at_once(coordinator, 500), [[] for _ in PROMPTS]
            running = all_at_once(coordinator, 500, streams)
            while len(streams[0]) < 20:
                await asyncio.sleep(0.001)
            with unfinished(coordinator):
                await switch(coordinator, plan_for(location, groups, [0, 5, 6]), overlap=True)
                assert not running.done()
            assert await running == quiet
            counters = coordinator.describe().counters
            assert counters.copied_pages and not counters.recomputed_tokens


@pytest.mark.long
async def test_the_reference_backend_sums_too(tiny_model):
    with shard_processes(2, "--backend", "reference") as started, served_file(tiny_model) as location:
        addresses = [address for _, address in started]
        async with coordinating(plan_for(location, addresses, [0, 6])) as coordinator:
            unsplit = await generate(coordinator, PROMPTS[0], 4)
        location, groups = in_tp_groups(location, addresses)
        async with coordinating(plan_for(location, groups, [0, 6])) as coordinator:
            first = await generate(coordinator, PROMPTS[0], 4)
            await switch(coordinator, plan_for(location, groups, [0, 6], pages=128, threads=2))  # a new mesh
            second = await generate(coordinator, PROMPTS[0], 4)
    for answer in (first, second):
        ours, theirs = (np.frombuffer(b"".join(row for _, row in a), np.float32) for a in (answer, unsplit))
        assert np.std(ours - theirs) < 0.001 * np.std(theirs)


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param([(1, signal.SIGKILL)], id="once"),
        pytest.param(
            [(0, signal.SIGKILL), (0, signal.SIGTERM), (1, signal.SIGSTOP)],
            id="in turn",
            marks=pytest.mark.long,
        ),
    ],
)
@pytest.mark.long
def test_streams_survive_a_lost_rank_and_only_its_substitute_loads(tiny_model, faults):
    def phases():
        """In the pipeline's order. The last state of a shard that is going or gone does not count."""
        states = [s["state"] for s in server.cluster()["shards"] if s["state"]]
        return [state["phase"] for state in states if state["incarnation"] not in victims]

    def loaded():
        states = [s["state"] for s in server.cluster()["shards"] if s["state"]]
        return {s["incarnation"]: s["fetched_bytes"] + s["neighbour_bytes"] + s["disk_bytes"] for s in states}

    victims = []
    with serving(tiny_model, "--tensor-parallel", 2, "--spares", 1) as server:
        quiet = list(map(text_of, four_streams(server)))
        for rank, number in faults:
            eventually(lambda: phases() == ["Serving", "Serving", "Standby"])
            victim, before = process_of(server, rank), loaded()
            group = [s["state"]["incarnation"] for s in server.cluster()["shards"][:2]]
            victims.append(group.pop(rank))
            (survivor,) = group
            streams = four_streams(server, lambda victim=victim, number=number: victim.send_signal(number))
            if number == signal.SIGSTOP:
                victim.kill()
            assert list(map(text_of, streams)) == quiet, (rank, number)
            assert loaded()[survivor] == before[survivor], (rank, number)


@pytest.mark.long
def test_a_draft_changes_no_answer_of_a_tp_group(tmp_path):
    model, draft = write_with_draft(tmp_path)
    command = ["run", model, "--tensor-parallel", 2, "-p", "abc", "--raw", "-n", 80, "--seed", 1]
    plain, drafted = layerline(*command, "--max-guesses", 0), layerline(*command, "--draft-model", draft)
    assert (plain.returncode, drafted.returncode) == (0, 0), drafted.stderr
    assert plain.stdout.strip() and drafted.stdout == plain.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "-p", "a", "--tensor-parallel", 3], "since it has 2 key heads; these would: 2"),
        (["run", "-p", "a", "--tensor-parallel", 2, "--shards", 1], "needs 2 shards"),
        (["plan", "--shard", "1Gi", "--tensor-parallel", 2], "needs 2 shards"),
    ],
)
def test_a_degree_that_cannot_be_had_is_refused(tiny_model, arguments, message):
    result = layerline(arguments[0], tiny_model, *arguments[1:])
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
