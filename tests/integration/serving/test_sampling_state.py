"""Grammars, penalties and scores give one answer, whatever happens to the request on its way."""

import asyncio
import contextlib
import json
from dataclasses import replace

import grpc
import psutil
import pytest

from layerline.protocol.coordinator_state import Successor
from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.rpc.channels import listen
from layerline_coordinator.interface.output_format import OutputConstraint
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.server.control_service import ControlService
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.request_stream import RequestStream
from support.pipelines import coordinating, plan_for, switch
from support.processes import shard_processes
from support.runtime import served_file

ROW = {"properties": {"number": {"enum": [1, 22]}, "text": {"type": "string", "maxLength": 3}}}
ROW |= {"type": "object", "required": ["number", "text"], "additionalProperties": False}
ROWS = OutputConstraint("json_schema", {"type": "array", "items": ROW, "minItems": 5, "maxItems": 5})
PLAIN = GenerationOptions(
    max_tokens=150, temperature=0.3, seed=1, alternatives=2, score_from=1, ignore_eos=True
)
JOBS = [
    InferenceRequest(
        ["rows: " * 14], replace(PLAIN, max_tokens=500, ignore_eos=False, constraint=ROWS, presence_penalty=1)
    ),
    InferenceRequest(
        ["x"],
        replace(
            PLAIN, ignore_eos=False, constraint=OutputConstraint("regex", "(a[b-d]{2} ){30}"), typical_p=0.8
        ),
    ),
    InferenceRequest(
        ["abab" * 50], replace(PLAIN, frequency_penalty=0.02, repetition_penalty=1.1, logit_bias={9: 2})
    ),
    InferenceRequest(["abab" * 40, "cd" * 45], replace(PLAIN, choices=2, max_tokens=90, score_from=40)),
]
PLAIN = EngineOptions(prefixes=False, guesses=0)


@pytest.fixture(scope="module")
def location(tiny_model):
    with served_file(tiny_model) as location:
        yield location


async def answer(coordinator, job, mishaps=()):
    """The mishaps come one after the other, from the fifth token on."""
    mishaps, read = list(mishaps), 0
    with contextlib.closing(RequestStream(coordinator, job)) as completion:
        await completion.start()
        pieces = [[] for _ in completion.choices]
        while completion.num_unfinished:
            if piece := await completion.next():
                pieces[piece.choice.index].append((piece.text, piece.token_id, piece.score))
                if (read := read + 1) >= 5 and mishaps:
                    await mishaps.pop(0)()
    return [(list(choice.prompt_scores), own) for choice, own in zip(completion.choices, pieces, strict=True)]


async def together(coordinator, *mishaps):
    return await asyncio.gather(
        answer(coordinator, JOBS[0], mishaps), *(answer(coordinator, j) for j in JOBS[1:])
    )


@pytest.fixture
async def expected(location, shards):
    async with coordinating(plan_for(location, shards, [0, 6]), shortcuts=PLAIN) as coordinator:
        answers = [await answer(coordinator, job) for job in JOBS]
    ((scores, pieces),) = answers[0]
    assert len(json.loads("".join(text for text, *_ in pieces))) == 5 and len(scores) == 6 * 14 - 1
    return answers


async def test_in_a_batch_with_draft_tokens_and_in_a_pool_that_is_too_small(location, shards, expected):
    async with coordinating(plan_for(location, shards, [0, 2, 3, 6])) as coordinator:
        for job, own in zip(JOBS[:3], expected, strict=False):
            before = coordinator.describe().counters.accepted_tokens
            assert await answer(coordinator, job) == own
            assert coordinator.describe().counters.accepted_tokens > before or job is JOBS[2]
        assert await together(coordinator) == expected
        await switch(coordinator, plan_for(location, shards, [0, 6], pages=32, step_tokens=24, context=512))
        assert await together(coordinator) == expected
        assert coordinator.describe().counters.recomputed_tokens


async def test_through_the_death_of_a_shard_and_of_the_grammars_process(location, shards, expected):
    async def kill_the_tokenizer():
        (host,) = [
            child for child in psutil.Process().children() if child.pid == tokenizer._host._process.pid
        ]
        host.kill()

    async def kill_the_shard():
        process.kill()

    with shard_processes(1) as ((process, address),):
        plan, standby = (
            plan_for(location, [shards[0], address], [0, 3, 6]),
            plan_for(location, shards, [0, 6]),
        )
        async with coordinating(plan, standbys=(standby,)) as coordinator:
            tokenizer = coordinator.served.model.tokenizer
            first_host = tokenizer._host
            assert await together(coordinator, kill_the_shard, kill_the_tokenizer) == expected
            assert coordinator.describe().counters.recoveries == 1 and tokenizer._host is not first_host


async def test_through_a_hand_over(location, shards, expected):
    async def hand_over():
        await first.hand_over(Successor(address=f"127.0.0.1:{port}"))

    plan, second, server = plan_for(location, shards, [0, 6]), Coordinator(), grpc.aio.server()
    services.add_CoordinatorServicer_to_server(ControlService(second), server)
    port = listen(server, "127.0.0.1", 0)
    await server.start()
    try:
        await switch(second, plan_for(location, shards[1:], [0, 2, 6]))
        async with coordinating(plan) as first:
            assert await together(first, hand_over) == expected
            assert second.served.engine.timings()
            assert await answer(first, JOBS[3]) == expected[3]  # with the prompt's scores
    finally:
        await server.stop(0)
        await second.close()
