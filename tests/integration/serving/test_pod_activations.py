"""Stages in one pod, as real processes, pass their activations through shared memory."""

import contextlib
import os
import signal
from pathlib import Path

import grpc
import psutil
import pytest

from layerline.protocol.directive import Timeouts
from layerline.protocol.proto.layerline_pb2 import Step
from layerline.protocol.proto.layerline_pb2_grpc import ShardStub
from layerline.rpc.channels import dial_shard
from support.family_runs import REQUESTS, Family, WatchedPipeline, complete, until
from support.pipelines import coordinating, in_tp_groups, switch, unfinished
from support.processes import eventually, free_port, started
from support.runtime import served_file
from support.shard_forks import forked_pod
from support.tiny import write_tiny_model

BUFFER = "layerline-activations"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("pod") / "tiny.gguf", layers=6)
    with served_file(path) as location:
        yield Family(path, location)


@pytest.fixture
def pod():
    with forked_pod(3) as workers:
        yield workers


def buffers_read_by(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sum(BUFFER in line and " r--s " in line for line in lines)


@contextlib.contextmanager
def buffer_of(pid):
    links = (path for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink())
    with next(path for path in links if BUFFER in str(path.resolve())).open("rb") as buffer:
        yield buffer


def has_carried_rows(pid):
    """Whether the process has written more to its buffer than the handshake's pattern."""
    with buffer_of(pid) as buffer:
        return any(os.pread(buffer.fileno(), 4096, 2048))


async def undisturbed(coordinator):
    return WatchedPipeline(
        coordinator, {request: await complete(coordinator, request) for request in REQUESTS}
    )


async def test_the_bits_stay_through_a_move_and_the_death_of_a_reader_and_writer(model, pod, forked_shards):
    (a, b, c), stranger = pod, forked_shards[0]
    async with coordinating(model.plan([stranger])) as coordinator:
        pipeline = await undisturbed(coordinator)
        await switch(coordinator, model.plan([a.address, b.address, stranger]))
        await pipeline.check(REQUESTS, "pod")
        assert has_carried_rows(a.pid) and [buffers_read_by(worker.pid) for worker in pod] == [0, 1, 0]

        running = pipeline.check(REQUESTS, "move")
        with unfinished(coordinator, tokens=12):
            await until(lambda: all(pipeline.streams))
            plan, standby = model.plan([c.address, b.address, a.address]), model.plan([a.address, c.address])
            await switch(coordinator, plan, overlap=True, standbys=(standby,))
        await running
        assert pipeline.counted("recomputed_tokens") == 0
        await until(lambda: [buffers_read_by(worker.pid) for worker in pod] == [1, 1, 0])

        def kill_under_a_step():
            if sum(map(len, pipeline.streams)) > 20:
                pipeline.on_step = lambda: None
                b.kill()

        pipeline.on_step = kill_under_a_step
        await pipeline.check(REQUESTS, "kill")
        assert pipeline.counted("recomputed_tokens") > 0
        await until(lambda: (buffers_read_by(a.pid), buffers_read_by(c.pid)) == (0, 1))


@pytest.mark.long
async def test_a_frozen_worker_loses_no_stream_and_leaves_no_link_once_it_thaws(model, pod):
    a, b, c = pod
    async with coordinating(model.plan([a.address])) as coordinator:
        pipeline = await undisturbed(coordinator)
        plan, standby = model.plan([a.address, b.address, c.address]), model.plan([a.address, c.address])
        await switch(coordinator, plan, standbys=(standby,), patience=Timeouts(detection_seconds=2))

        def freeze_under_a_step():
            if sum(map(len, pipeline.streams)) > 20:
                pipeline.on_step = lambda: None
                os.kill(b.pid, signal.SIGSTOP)

        pipeline.on_step = freeze_under_a_step
        await pipeline.check(REQUESTS, "frozen")
        assert coordinator.describe().plan == standby and buffers_read_by(c.pid) == 2
        await switch(coordinator, standby)
        os.kill(b.pid, signal.SIGCONT)  # It now runs and forwards its unread steps, under the old epoch.
        await pipeline.check(REQUESTS, "thawed")
        await switch(coordinator, plan, overlap=True)
        await pipeline.check(REQUESTS, "back")
        await until(lambda: [buffers_read_by(worker.pid) for worker in pod] == [0, 1, 1])


@pytest.mark.long
async def test_a_tensor_parallel_group_gets_rows_that_came_through_the_buffer(model, pod, forked_shards):
    location, apart = in_tp_groups(
        model.location, [forked_shards[0], pod[2].address, pod[1].address, forked_shards[1]]
    )
    together = [(pod[0].address, pod[2].address), apart[1]]
    async with coordinating(model.plan(apart, location=location)) as coordinator:
        expected = await complete(coordinator, REQUESTS[2])
        await switch(coordinator, model.plan(together, location=location))
        assert await complete(coordinator, REQUESTS[2]) == expected
    assert has_carried_rows(pod[0].pid)


async def test_a_step_that_names_an_unknown_buffer_only_ends_its_own_stream(model, pod, forked_shards):
    async with coordinating(model.plan([pod[0].address, pod[1].address, forked_shards[0]])) as coordinator:
        expected, epoch = await complete(coordinator, REQUESTS[1]), coordinator.describe().epoch
        for address, layer in (pod[1].address, 2), (forked_shards[0], 4):
            step = Step(epoch=epoch, id=1, next_layer=layer, activations_buffer=bytes(16))
            with dial_shard(address) as channel, pytest.raises(grpc.RpcError, match="StaleOrder"):
                list(ShardStub(channel).Forward(iter([step])))
        assert await complete(coordinator, REQUESTS[1]) == expected
        assert coordinator.describe().epoch == epoch


@pytest.mark.long
async def test_a_pods_workers_find_each_other_again_after_a_restart(model):
    port = free_port()
    addresses = [f"127.0.0.1:{own}" for own in (port, free_port(port + 100))]
    with started("shard", "--port", port, "--device", "cpu", "--device", "cpu") as process:
        expected = None
        for starts, stages in (2, addresses), (3, addresses[::-1]):
            eventually(lambda starts=starts: process.log().count("listening on") == starts)
            (second,) = psutil.Process(process.pid).children()
            async with coordinating(model.plan(stages)) as coordinator:
                actual = await complete(coordinator, REQUESTS[2])
                assert actual == (expected := expected or actual)
            assert has_carried_rows(process.pid if stages == addresses else second.pid)
            second.send_signal(signal.SIGKILL)
