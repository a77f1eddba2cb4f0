"""What the kernel holds for a reader that is behind, which a container's memory limit counts."""

import socket
import sys

import pytest

from layerline.sources.http_client import socket_buffers, transport
from layerline.sources.http_client.socket_buffers import RECEIVE_BUFFER_BYTES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's buffers are bounded")
MIB = 1 << 20


@pytest.fixture(params=[0, 1], ids=["any way", "under a low rmem_max"])
def ways(request, monkeypatch):
    monkeypatch.setattr(socket_buffers, "_WAYS", socket_buffers._WAYS[request.param :])
    for cached in (socket_buffers.bounding_options, transport._pool):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    if not socket_buffers.bounding_options():
        pytest.skip("this kernel is older than 5.14")


def test_a_fast_transfer_does_not_grow_its_buffer(web, ways):
    with (web.folder / "data").open("wb") as file:
        file.truncate(128 * MIB)
    with (
        transport.get(f"{web.url}/data", {}, targets={}) as response,
        socket.fromfd(response.fileno(), socket.AF_INET, socket.SOCK_STREAM) as line,
    ):
        sizes = set()
        while response.read(4 * MIB):
            sizes.add(line.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF))
    assert sizes == {RECEIVE_BUFFER_BYTES}
