"""What goes between the ranks of a group, as someone on the network between them finds it."""

import contextlib
import random
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from layerline.errors import LayerlineError
from layerline.protocol.shard_requests import RankConfig
from layerline.rpc import tls
from layerline.rpc.certificate_authority import issue
from layerline.rpc.clients import ShardClient
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.distributed.native_group import NativeTPGroup
from layerline_shard.distributed.rendezvous import Rendezvous
from layerline_shard.distributed.torch_group import TorchTPGroup
from support.pipelines import coordinating, generate, in_tp_groups, plan_for
from support.processes import shard_processes
from support.runtime import served_file
from support.tls import client_context, write_files

OWN, FOREIGN = issue("own"), issue("other")
PROMPT = list(range(3, 73))
CPU = torch.device("cpu")


@pytest.fixture
def as_shard(monkeypatch):
    monkeypatch.setattr(tls, "_of_process", lambda: OWN["shard"])


def together(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def doorways_for(ranks):
    doorways = [Rendezvous("127.0.0.1") for _ in range(ranks)]
    return doorways, [doorway.address.model_copy(update={"host": "127.0.0.1"}) for doorway in doorways]


def meet(doorways, doors):
    configs = [RankConfig(rank=rank, doors=doors) for rank in range(len(doors))]
    return together([lambda d=d, s=s: d.connect(s, 30) for d, s in zip(doorways, configs, strict=True)])


class Tap:
    """Passes one connection on, and keeps what it saw."""

    def __init__(self, door):
        self.seen, self.spoiling = bytearray(), False
        listener = socket.create_server(("127.0.0.1", 0))
        self.door = door.model_copy(update={"port": listener.getsockname()[1]})
        threading.Thread(target=self._join, args=(listener, door), daemon=True).start()

    def _join(self, listener, door):
        with listener, listener.accept()[0] as one, socket.create_connection((door.host, door.port)) as other:
            together([lambda: self._copy(one, other), lambda: self._copy(other, one)])

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                target.sendall(data[:-1] + bytes([data[-1] ^ self.spoiling]))
            target.shutdown(socket.SHUT_RDWR)


def group_on(kind, mesh):
    ranks = len(mesh.sockets) + 1
    group = NativeTPGroup(NativeBackend(), mesh.rank, ranks) if kind == "native" else TorchTPGroup(CPU, ranks)
    group.connect(mesh)
    return group


def summed(group, share):
    total = torch.zeros(share.shape)
    group.all_reduce_add(total, torch.from_numpy(share.copy()))
    return total.numpy()


@pytest.mark.parametrize("kind", ["native", "reference"])
def test_shares_of_any_size_are_summed_in_order_and_never_seen(kind, as_shard):
    doorways, doors = doorways_for(3)
    tap, chance = Tap(doors[1]), random.Random(0)
    groups = [group_on(kind, mesh) for mesh in meet(doorways, [doors[0], tap.door, doors[2]])]
    # One TLS record holds 4,096 of them, and the last is more than the sockets hold.
    for rows, columns in [(1, 32), (1, 4096), (1, 4128), (chance.randint(2, 9), 992), (600, 4096)]:
        shares = np.random.default_rng(rows).standard_normal((3, rows, columns), np.float32)
        calls = [
            lambda t=t, s=s: (summed(t, s), t.all_gather(torch.from_numpy(s), 16).numpy())
            for t, s in zip(groups, shares, strict=True)
        ]
        tap.seen.clear()
        for total, beside in together(calls):
            assert np.array_equal(total, shares[0] + shares[1] + shares[2])
            assert np.array_equal(beside, np.concatenate(shares[:, :, :16], axis=1))
        assert len(tap.seen) > 2 * shares[0].nbytes
        assert not any(share[0, :4].tobytes() in tap.seen for share in shares)


@pytest.mark.parametrize("kind", ["native", "reference"])
@pytest.mark.parametrize("fault", ["forged", "cut"])
def test_a_changed_byte_or_a_cut_ends_the_step(kind, fault, as_shard):
    doorways, doors = doorways_for(2)
    tap = Tap(doors[0])
    meshes, share = meet(doorways, [tap.door, doors[1]]), np.ones((1, 32), np.float32)
    if fault == "forged":
        tap.spoiling = True
        meshes[1].broadcast(share.tobytes())
    else:
        threading.Timer(0.05, meshes[0].cut).start()
    with pytest.raises(ConnectionError):
        summed(group_on(kind, meshes[0]), share)
    assert share.tobytes() not in tap.seen


def hello(door, rank):
    return struct.pack("<32sH", door.key.encode(), rank)


def test_the_key_admits_nobody_without_a_shards_certificate(as_shard):
    doorways, doors = doorways_for(2)
    trusting = {"ca.crt": OWN["shard"].authorities}
    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(doorways[0].connect, RankConfig(rank=0, doors=doors), 60)
        for files in (None, trusting, FOREIGN["shard"].files() | trusting, OWN["source"].files()):
            line = socket.create_connection(("127.0.0.1", doors[0].port), 30)
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                line = client_context(files).wrap_socket(line) if files else line
                line.sendall(hello(doors[0], 1))
                while line.recv(64):  # until it is hung up on
                    pass
            line.close()
        follower = doorways[1].connect(RankConfig(rank=1, doors=doors), 60)
        leader.result().broadcast(b"step")
    assert follower.receive_broadcast() == b"step"


def test_a_rank_does_not_give_the_key_to_a_door_that_has_no_tls(as_shard):
    doorways, doors = doorways_for(2)
    doorways[0].close()
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        doors[0] = doors[0].model_copy(update={"port": impostor.getsockname()[1]})
        with pytest.raises(LayerlineError, match="cannot connect"):
            doorways[1].connect(RankConfig(rank=1, doors=doors), 0.2)
        with impostor.accept()[0] as line:
            assert doors[0].key[:32].encode() not in line.recv(1 << 16)


def test_with_a_rank_of_the_release_before_a_tp_group_meets_and_sums_as_that_does(as_shard):
    doorways, doors = doorways_for(2)
    doors[1] = doors[1].model_copy(update={"key": "0" * 32})
    with socket.create_connection(("127.0.0.1", doors[0].port)) as earlier:
        earlier.sendall(hello(doors[0], 1))
        doorways[0].connect(RankConfig(rank=0, doors=doors), 30).broadcast(b"step")
        assert earlier.recv(8, socket.MSG_WAITALL) == b"\4\0\0\0step"
    doorways[1].close()

    doorways, doors = doorways_for(2)
    meshes = meet(doorways, [doors[0].model_copy(update={"key": doors[0].key[:32]}), doors[1]])
    assert all(mesh.needs_gloo for mesh in meshes)
    share = np.ones((2, 32), np.float32)
    totals = together([lambda mesh=mesh: summed(group_on("reference", mesh), share) for mesh in meshes])
    assert np.array_equal(totals, [2 * share] * 2)


async def test_real_ranks_talk_under_tls_which_changes_no_bit(tiny_model, shards, tmp_path, monkeypatch):
    async def answer(addresses):
        location, groups = in_tp_groups(whole, addresses)
        async with coordinating(plan_for(location, groups, [0, 6])) as coordinator:
            return await generate(coordinator, PROMPT, 8)

    async def through_a_tap(client, order):
        taps.append(Tap((await listen(client, order)).model_copy(update={"host": "127.0.0.1"})))
        return taps[-1].door

    folder, taps, listen = write_files(tmp_path, OWN["shard"].files()), [], ShardClient.listen
    with served_file(tiny_model) as whole, shard_processes(2, "--tls-dir", folder) as started:
        plain = await answer(shards[:2])
        monkeypatch.setattr(tls, "_of_process", lambda: OWN["coordinator"])
        monkeypatch.setattr(ShardClient, "listen", through_a_tap)
        assert await answer([address for _, address in started]) == plain
    assert taps[0].seen.startswith(b"\x16\x03") and len(taps[0].seen) > 100_000
