"""Connects the ranks of a tensor-parallel group, which admit each other by a key and by mutual TLS.

TLS is used only if the shards have certificates.
"""

import contextlib
import secrets
import socket
import struct
import time

from layerline.errors import SHARD_LOST, LayerlineError
from layerline.protocol.shard_requests import RankConfig, RendezvousAddress
from layerline.rpc import tls
from layerline_shard.distributed.socket_mesh import SocketMesh

_KEY_BYTES = 16
_HELLO = struct.Struct(f"<{2 * _KEY_BYTES}sH")  # the listener's key, and the caller's rank
# This follows the key of a rank that supports TLS and needs no gloo. A coordinator of the previous release
# would drop a separate field, whereas a rank of that release just leaves the suffix out of its hello.
_TLS_SUFFIX = "+tls"
# The TCP timeout is longer than the detection time, because a rank that is still computing takes no bytes
# either. A dead rank is noticed sooner by other means.
_TCP_TIMEOUT_FACTOR = 3


class Rendezvous:
    """Listens for the higher ranks of one group, on a port that the system chooses.

    Whether the group uses TLS follows from its ranks' addresses, which only the coordinator can give. Nothing
    that a caller sends can therefore make a rank settle for plain text.
    """

    def __init__(self, host: str) -> None:
        self._listener = listener_on(host)
        self._key = secrets.token_hex(_KEY_BYTES)
        self.address = RendezvousAddress(port=self._listener.getsockname()[1], key=self._key + _TLS_SUFFIX)

    def close(self) -> None:
        self._listener.close()

    def connect(self, config: RankConfig, seconds: float) -> SocketMesh:
        """Dials the lower ranks, admits the higher ones, and stops listening.

        Raises `SHARD_LOST` if that takes more than `seconds`.
        """
        deadline, rank = time.monotonic() + seconds, config.rank
        all_support_tls = all(address.key.endswith(_TLS_SUFFIX) for address in config.doors)
        own = tls.between_machines() if all_support_tls else None
        sockets: dict[int, socket.socket] = {}
        try:
            with self._listener, contextlib.ExitStack() as close_on_failure:
                for other, address in enumerate(config.doors[:rank]):
                    sock = socket.create_connection((address.host, address.port), _seconds_left(deadline))
                    sockets[other] = close_on_failure.enter_context(_secured(sock, own, server=False))
                    sockets[other].sendall(_HELLO.pack(address.key.encode(), rank))
                while awaited := set(range(rank + 1, len(config.doors))) - sockets.keys():
                    self._listener.settimeout(_seconds_left(deadline))
                    sock = self._listener.accept()[0]
                    sock.settimeout(_seconds_left(deadline) / 2)
                    with contextlib.suppress(OSError):  # a stranger, or a rank of an earlier attempt
                        sock = close_on_failure.enter_context(_secured(sock, own, server=True))
                        if (caller := self._read_hello(sock)) in awaited:
                            sockets[caller] = sock
                    if sock not in sockets.values():
                        sock.close()
                close_on_failure.pop_all()
        except OSError as error:
            raise LayerlineError(
                SHARD_LOST, f"the ranks of a tensor-parallel group cannot connect to each other: {error}"
            ) from None
        others = [sockets[other] for other in sorted(sockets)]
        return SocketMesh(rank, others, _TCP_TIMEOUT_FACTOR * seconds, needs_gloo=not all_support_tls)

    def _read_hello(self, sock: socket.socket) -> int:
        """Returns the caller's rank, or -1 if it lacks the key."""
        hello = b""
        while len(hello) < _HELLO.size:
            if not (more := sock.recv(_HELLO.size - len(hello))):
                return -1
            hello += more
        key, rank = _HELLO.unpack(hello)
        return int(rank) if secrets.compare_digest(key, self._key.encode()) else -1


def listener_on(host: str) -> socket.socket:
    """Listens on any free port of `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=host == "::")


def _secured(sock: socket.socket, own: tls.Certificates | None, *, server: bool) -> socket.socket:
    """Wraps `sock` in TLS if there are certificates, and closes it unless the peer proves to be a shard."""
    if own is None:
        return sock
    # Without this, the hello would wait for a delayed ACK.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    secured = tls.context_for(own, server=server).wrap_socket(sock, server_side=server)
    if tls.peer_role(secured) != "shard":
        secured.close()
        raise ConnectionError("the other end is no shard")
    return secured


def _seconds_left(deadline: float) -> float:
    return max(1e-3, deadline - time.monotonic())
