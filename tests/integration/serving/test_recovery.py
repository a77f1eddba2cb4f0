"""Faults in mid-stream under `layerline serve`. The same faults in Kubernetes are in tests/e2e."""

import json
import signal

import pytest

from support.processes import eventually, serving, shard_processes
from support.streams import four_streams, process_of, text_of


def is_whole(server):
    return [s["state"] and s["state"]["phase"] for s in server.cluster()["shards"]] == [
        "Serving",
        "Serving",
        "Standby",
    ]


KILL, STOP, FREEZE = (
    (0, signal.SIGKILL, "recoveries"),
    (1, signal.SIGTERM, "moves"),
    (1, signal.SIGSTOP, "recoveries"),
)


# The Kubernetes tests kill and stop shards too.
@pytest.mark.parametrize(
    "faults",
    [
        pytest.param([FREEZE], id="a freeze"),
        pytest.param([KILL, STOP, FREEZE], id="each in turn", marks=pytest.mark.long),
    ],
)
def test_streams_survive_a_shard_that_is_killed_stopped_or_frozen(tiny_model, faults):
    with serving(tiny_model, "--shards", 2, "--spares", 1) as server:
        quiet = list(map(text_of, four_streams(server)))
        for stage, number, counter in faults:
            eventually(lambda: is_whole(server))
            victim, before = process_of(server, stage), server.cluster()["counters"]
            streams = four_streams(server, lambda victim=victim, number=number: victim.send_signal(number))
            if number == signal.SIGSTOP:
                victim.kill()  # frozen, it would not notice its parent end
            assert list(map(text_of, streams)) == quiet
            after = server.cluster()
            assert after["counters"][counter] == before[counter] + 1
            assert (after["counters"]["recomputed_tokens"] > before["recomputed_tokens"]) == (
                counter == "recoveries"
            )
            assert not any(s["state"]["refetched_bytes"] for s in after["shards"] if s["state"])


def test_with_no_shard_left_requests_wait_with_keep_alives_and_then_learn_why(tiny_model, tmp_path):
    with shard_processes(1) as ((shard, address),):
        (tmp_path / "c.toml").write_text(
            f'timeouts.hold_seconds = 11\n[[shards]]\nname = "only"\naddress = "{address}"'
        )
        with serving(tiny_model, "--distributed", tmp_path / "c.toml") as server:
            for lines in four_streams(server, shard.kill):
                assert ": waiting" in lines
                assert "only" in json.loads(lines[-1][6:])["error"]["message"]
            assert server.get("/health").status_code == 503
            refusal = server.post("/v1/completions", json={"prompt": "a"})
            assert refusal.status_code == 503 and "only" in refusal.json()["error"]["message"]
