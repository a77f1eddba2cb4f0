"""Passes rows between two processes through a pod's buffer, which is CUDA's IPC memory if there is a GPU."""

from pathlib import Path

import pytest
import torch

from layerline_shard.backends.device_copies import to_host
from layerline_shard.distributed.pod_mailboxes import open_mailboxes
from layerline_shard.server.device_links import DeviceLinks
from support.pod_senders import rows_for, sending_process
from support.processes import eventually

GPUS = [f"cuda:{index}" for index in range(min(2, torch.cuda.device_count()))]
PAIRS = [("cpu", "cpu"), *((writer, GPUS[0]) for writer in GPUS)]


def as_bytes(rows):
    return rows if isinstance(rows, bytes) else to_host(rows).tobytes()


def named_shared_memory(pid):
    return list(Path("/dev/shm").glob(f"torch_{pid}_*"))


@pytest.mark.parametrize("devices", PAIRS, ids="-".join)
def test_rows_cross_unchanged_and_a_killed_sender_leaves_nothing_behind(devices):
    writer, reader = map(torch.device, devices)
    if writer != reader and not torch.cuda.can_device_access_peer(reader, writer):
        pytest.skip("these GPUs cannot address each other's memory, so their activations go by gRPC")
    theirs, ours = open_mailboxes(devices)
    links = DeviceLinks(ours)
    with sending_process(theirs, links.address) as (process, send):
        for seed in range(0, 40, 2):
            names = send(seed), send(seed + 1)
            assert [as_bytes(links.take(name)) for name in names] == [
                rows_for(own).tobytes() for own in (seed, seed + 1)
            ]
        unread = send(0)
        process.kill()
        process.join()
    eventually(lambda: not links._receivers)
    assert links.take(unread) is None and not named_shared_memory(process.pid)
