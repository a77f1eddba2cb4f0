"""One `layerline shard` with several devices. The CPU, named twice, stands for two."""

import json
import signal

import psutil
import pytest

from support.processes import eventually, free_port, layerline, serving, started
from support.streams import four_streams, process_of, text_of


def two_free_ports():
    while True:
        try:
            free_port((port := free_port()) + 100)
            return port
        except OSError:
            continue


@pytest.fixture
def pod(tmp_path):
    port = two_free_ports()
    (tmp_path / "c.toml").write_text(f'[[shards]]\nname = "pod"\naddress = "127.0.0.1:{port}"')
    with started("shard", "--port", port, "--device", "cpu", "--device", "cpu") as process:
        eventually(lambda: process.log().count("listening on") == 2)
        yield process, tmp_path / "c.toml"


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.long
def test_both_devices_serve_and_the_second_comes_back_after_a_kill(pod, tiny_model):
    def stages():
        return [shard["name"] for shard in server.cluster()["shards"] if shard["layers"]]

    first, cluster = pod
    plan = json.loads(layerline("plan", tiny_model, "-f", cluster, "--json").stdout)
    assert [shard["name"] for shard in plan["shards"] if shard["step_seconds"] > 0] == ["pod", "pod/1"]
    with serving(tiny_model, "--distributed", cluster) as server:
        assert stages() == ["pod", "pod/1"]
        quiet = list(map(text_of, four_streams(server)))
        assert list(map(text_of, four_streams(server, process_of(server, 1).kill))) == quiet
        # With so small a model, it is not worth giving layers again.
        eventually(lambda: [bool(shard["state"]) for shard in server.cluster()["shards"]] == [True, True])
        (second,) = psutil.Process(first.pid).children()
        first.kill()
        eventually(lambda: has_ended(second))


def test_told_to_stop_they_both_end(pod):
    first, _ = pod
    (second,) = psutil.Process(first.pid).children()
    first.send_signal(signal.SIGTERM)
    assert first.wait(60) == 0 and has_ended(second)


def test_local_shards_take_a_device_each(tiny_model):
    result = layerline("run", tiny_model, "--device", "cpu", "--device", "cpu", "-p", "a", "-n", 2)
    assert result.returncode == 0 and "on shard-1" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shard", "--device", "cuda:99"], "there is no device 'cuda:99', only"),
        (["shard", "--device", "cpu", "--device", "cpu", "--port", 65500], "need a --port from 1 to 65435"),
        (["serve", "--gpu", "--distributed", "c.toml"], "to the shards themselves"),
    ],
)
def test_devices_that_cannot_be_had_are_refused(arguments, message):
    result = layerline(*arguments)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
