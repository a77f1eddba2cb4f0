"""Links between real processes, some of them behind a proxy that delays."""

import json
import socket

import pytest

from layerline.rpc.clients import survey_from_shard
from support.delay_proxy import DelayProxy
from support.processes import layerline
from support.replicas import replica_over
from support.runtime import served_file


async def test_a_shard_measures_delay_and_bandwidth_whoever_stays_silent(shards):
    with (
        DelayProxy(shards[1], delay=0.06) as distant,
        DelayProxy(shards[1], bytes_per_second=50_000) as thin,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        answering = [shards[2], distant.address, thin.address]
        found = await survey_from_shard(shards[0], [f"127.0.0.1:{silent.getsockname()[1]}", *answering])
    assert list(found.links) == answering
    near, far, narrow = found.links.values()
    assert near.delay_seconds < 0.02 < far.delay_seconds < 0.1
    assert 10 * near.seconds_per_byte < narrow.seconds_per_byte == pytest.approx(2e-5, rel=0.5)


async def test_the_loop_plans_around_a_distant_shard(shards, tiny_model):
    with DelayProxy(shards[0], delay=0.06) as distant, served_file(tiny_model) as location:
        async with replica_over([distant.address, *shards[1:]]) as replica:
            report = await replica.converge(location)
            assert [stage.display_name for stage in report.plan.stages] == ["shard-1", "shard-2"]
            found = await replica.client.survey([distant.address])
            assert 0.02 < found.links[distant.address].delay_seconds < 0.1


def used(*arguments):
    result = layerline("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return [shard["name"] for shard in json.loads(result.stdout)["shards"] if shard["layers"]]


def test_a_dry_run_measures_links_and_takes_the_objective(shards, tiny_model, tmp_path):
    with DelayProxy(shards[1], delay=0.06) as distant:
        tables = zip("abc", (shards[0], distant.address, shards[2]), strict=True)
        file = tmp_path / "cluster.toml"
        file.write_text("".join(f'[[shards]]\nname = "{n}"\naddress = "{a}"\n' for n, a in tables))
        assert used(tiny_model, "-f", file) == ["a", "c"]
    assert used(tiny_model, "--shard", "1Gi", "--shard", "1Gi", "--objective", "latency") == ["shard-0"]
