"""Tests the buffer through which a pod's workers pass activations, over shared memory."""

import random
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk, Step
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.distributed import shared_buffer
from layerline_shard.distributed.pod_mailboxes import open_mailboxes
from layerline_shard.runner.stage import Stage
from layerline_shard.server import device_links
from layerline_shard.server.device_links import DeviceLinks
from support.runtime import load_whole
from support.tiny import write_tiny_model

SIZE = 4096
CPUS = ["cpu"] * 3


def rows(seed, size):
    return np.random.default_rng(seed).integers(256, size=(1, size), dtype=np.uint8)


def soon(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def num_mapped_buffers():
    return Path("/proc/self/maps").read_text().count("layerline-activations")


@pytest.fixture
def pod():
    return [DeviceLinks(mailboxes, SIZE) for mailboxes in open_mailboxes(CPUS)]


def test_no_rows_are_overwritten_before_they_are_taken(pod):
    sender, *receivers = pod
    links, rng = [sender.connect(receiver.address) for receiver in receivers], random.Random(0)
    unread, refusals = [], 0
    for seed in range(2000):
        if unread and rng.random() < 0.45:
            receiver, name, sent = unread.pop(rng.randrange(len(unread)))
            assert receiver.take(name) == sent.tobytes()
            assert receiver.take(name) is None
        else:
            which, sent = rng.randrange(2), rows(seed, rng.randint(1, SIZE // 3))
            if name := links[which].put(sent):
                unread.append((receivers[which], name, sent))
            else:
                refusals += 1
                assert len(unread) >= 2
    assert 50 < refusals < 700
    assert all(receiver.take(name) == sent.tobytes() for receiver, name, sent in unread)
    assert links[0].put(rows(0, SIZE + 1)) is None and links[0].put(rows(0, SIZE))


def test_a_receiver_that_reads_nothing_never_blocks_the_sender():
    sender, receiver = (DeviceLinks(mailboxes, 1 << 20) for mailboxes in open_mailboxes(CPUS[:2]))
    link = sender.connect(receiver.address)
    for _ in range(2):
        names = list(filter(None, (link.put(rows(0, 8)) for _ in range(2000))))
        assert len(names) == 64 and all(map(receiver.take, names))


def test_only_an_announced_name_yields_rows(pod):
    sender, receiver, bystander = pod
    name = sender.connect(receiver.address).put(rows(0, 100))
    for other in b"", bytes(len(name)), name[:-1], name + b"\0", b"/proc/self/mem":
        assert receiver.take(other) is None
    assert bystander.take(name) is None and sender.take(name) is None
    assert receiver.take(name) == rows(0, 100).tobytes()


def test_another_pod_or_another_kind_of_device_gets_no_link(pod):
    stranger = DeviceLinks(open_mailboxes(CPUS)[1], SIZE)
    mixed = [DeviceLinks(mailboxes, SIZE) for mailboxes in open_mailboxes(["cpu", "meta"])]
    before = num_mapped_buffers()
    for address in stranger.address, "", pod[1].address + "0", pod[1].address.replace("/", "/-"):
        assert pod[0].connect(address) is None
    assert mixed[0].connect(mixed[1].address) is None
    assert num_mapped_buffers() == before


def test_a_closed_link_keeps_its_rows_until_the_receiver_has_stopped_reading(pod, monkeypatch):
    sender, receiver, other = pod
    old, new = sender.connect(receiver.address), sender.connect(other.address)
    name, mapped = old.put(rows(0, SIZE)), num_mapped_buffers()
    reading, go_on, taken, read = threading.Event(), threading.Event(), [], shared_buffer.ReadableBuffer.read

    def slowly(*arguments):
        reading.set()
        go_on.wait(30)
        return read(*arguments)

    monkeypatch.setattr(shared_buffer.ReadableBuffer, "read", slowly)
    taker = threading.Thread(target=lambda: taken.append(receiver.take(name)))
    taker.start()
    reading.wait(30)
    old.close()
    time.sleep(0.05)  # The receiver has seen the link's end by now.
    assert new.put(rows(1, SIZE)) is None
    go_on.set()
    taker.join()
    assert taken == [rows(0, SIZE).tobytes()]
    assert new.put(rows(1, SIZE)) and old.put(rows(1, 1)) is None
    soon(lambda: num_mapped_buffers() == mapped - 1)


def test_links_of_past_epochs_leave_no_rows_or_descriptors_behind(pod):
    sender, receiver, _ = pod

    def one_epoch():
        link = soon(lambda: sender.connect(receiver.address))
        name = soon(lambda: link.put(rows(0, SIZE // 2 + 1)))  # Nothing takes these.
        link.close()
        soon(lambda: not receiver._receivers)
        assert receiver.take(name) is None

    one_epoch()
    before = psutil.Process().num_fds()
    for _ in range(20):
        one_epoch()
    assert psutil.Process().num_fds() < before + 4


@pytest.mark.parametrize("fault", ["cannot open", "reads other bytes", "is silent"])
def test_a_failed_handshake_gives_no_link_and_spoils_no_later_one(pod, monkeypatch, fault):
    sender, receiver, _ = pod
    go_on, read = threading.Event(), shared_buffer.ReadableBuffer.read

    def faulty(buffer, offset, size):
        if fault == "cannot open":
            raise RuntimeError("peer access is not supported")
        return bytes(size) if fault == "reads other bytes" else go_on.wait(30) and read(buffer, offset, size)

    with monkeypatch.context() as patches:
        patches.setattr(device_links, "_HANDSHAKE_SECONDS", 0.05 if fault == "is silent" else 30)
        patches.setattr(shared_buffer.ReadableBuffer, "read", faulty)
        assert sender.connect(receiver.address) is None
        go_on.set()
    link = sender.connect(receiver.address)
    assert receiver.take(soon(lambda: link.put(rows(0, SIZE)))) == rows(0, SIZE).tobytes()


@pytest.mark.parametrize("missing", ["os.memfd_create", "socket.SOCK_SEQPACKET"])
def test_a_system_that_cannot_share_memory_gets_no_link(pod, monkeypatch, missing):
    monkeypatch.delattr(missing)
    assert pod[0].connect(pod[1].address) is None


@pytest.mark.parametrize("cut", [1, 3])
def test_a_stage_takes_rows_as_the_flat_tensor_that_a_gpu_receives(tmp_path, cut):
    ops = NativeBackend()
    model, handed = load_whole(write_tiny_model(tmp_path / "m.gguf"), ops), []

    def hand_over(rows):
        handed.append(torch.as_tensor(rows).view(torch.uint8).flatten().clone())
        return b"name"

    def run(stages):
        sampling = Sampling(temperature=1, top_p=1, return_logits=True)
        outcome = Step(chunks=[SequenceChunk(length=5, pages=[0], sampling=sampling)], tokens=range(5))
        for layers in stages:
            stage = Stage("a", 1, model, layers, ops, 1, hand_over=hand_over)
            outcome = stage.run(outcome, handed.pop() if handed else None)
            assert not getattr(outcome, "activations", b"")
        return outcome.samples[0]

    whole = run([range(4)])
    assert whole.logits and run([range(cut), range(cut, 4)]) == whole
