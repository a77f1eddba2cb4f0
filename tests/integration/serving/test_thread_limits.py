"""The limits on a shard's threads, from the directive to the backend."""

import asyncio
import contextlib

import pytest

from layerline.protocol.directive import Directive, EngineOptions
from layerline.protocol.model_location import ModelOptions
from layerline_shard.device.probe import Probe
from layerline_shard.server.grpc_service import ShardServer
from support.pipelines import coordinating, generate, plan_for
from support.runtime import served_file

PROMPT = list(range(3, 23))


@pytest.fixture(scope="module")
def probe():
    return Probe()


@pytest.fixture
def address(probe):
    with contextlib.closing(ShardServer(probe, "127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.fixture
def threads_used(probe, monkeypatch):
    used, use_threads = [], probe.backend.use_threads
    monkeypatch.setattr(probe.backend, "use_threads", lambda count: used.append(count) or use_threads(count))
    return used


async def test_new_limits_apply_without_a_reload(address, threads_used, tiny_model):
    with served_file(tiny_model) as location:
        plan = plan_for(location, [address], [0, 6], threads=3)
        async with coordinating(
            plan, shortcuts=EngineOptions(prefill_threads=2, decode_threads=1)
        ) as coordinator:
            threads_used.clear()
            tokens, supervisor = await generate(coordinator, PROMPT, 3), coordinator.served.supervisor
            assert threads_used == [2, 1, 1]
            await supervisor.monitor.refresh(plan.stages)
            (before,) = supervisor.monitor.states_of(plan.stages)

            await coordinator.apply(Directive(plan=plan, shortcuts=EngineOptions(decode_threads=2)))
            async with asyncio.timeout(60):
                while coordinator.describe().epoch == before.epoch or coordinator.describe().changing_to:
                    await asyncio.sleep(0.01)
            threads_used.clear()
            assert await generate(coordinator, PROMPT, 3) == tokens
            assert threads_used == [3, 2, 2]
            await supervisor.monitor.refresh(plan.stages)
            (after,) = supervisor.monitor.states_of(plan.stages)
    assert (after.holdings, after.fetched_bytes) == (before.holdings, before.fetched_bytes)


async def test_limits_that_come_with_the_model_as_in_the_first_release_still_apply(
    address, threads_used, tiny_model
):
    with served_file(tiny_model) as location:
        location = location.model_copy(update={"options": ModelOptions(prefill_threads=2, decode_threads=1)})
        async with coordinating(plan_for(location, [address], [0, 6], threads=3)) as coordinator:
            threads_used.clear()
            await generate(coordinator, PROMPT, 3)
    assert threads_used == [2, 1, 1]
