"""How the ranks of a team find and admit each other: by a key and, with certificates, under mutual TLS."""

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
_HELLO = struct.Struct(f"<{2 * _KEY_BYTES}sH")  # the door's key, and the caller's rank
# Follows the key of a rank that has TLS and needs no gloo. A field of its own would be dropped by a
# coordinator of the release before, whereas a rank of that release just leaves this out of its hello.
_TLS_SUFFIX = "+tls"
# A rank that is still computing takes no bytes either. One that has died is noticed sooner, in other ways.
_TCP_TIMEOUT_FACTOR = 3


class Rendezvous:
    """Listens for the higher ranks of one team, on a port of the system's choosing.

    Whether the team is under TLS follows from its doors, which only the coordinator can name. So nothing
    that a caller sends can make a rank settle for plain text.
    """

    def __init__(self, host: str) -> None:
        self._listener = listener_on(host)
        self._key = secrets.token_hex(_KEY_BYTES)
        self.door = RendezvousAddress(port=self._listener.getsockname()[1], key=self._key + _TLS_SUFFIX)

    def close(self) -> None:
        self._listener.close()

    def connect(self, seating: RankConfig, seconds: float) -> SocketMesh:
        """Dials the lower ranks and admits the higher. Raises `SHARD_LOST` if that takes over `seconds`."""
        deadline, rank = time.monotonic() + seconds, seating.rank
        current = all(door.key.endswith(_TLS_SUFFIX) for door in seating.doors)
        own = tls.between_machines() if current else None
        sockets: dict[int, socket.socket] = {}
        try:
            with self._listener, contextlib.ExitStack() as unless_met:
                for other, door in enumerate(seating.doors[:rank]):
                    sock = socket.create_connection((door.host, door.port), _seconds_left(deadline))
                    sockets[other] = unless_met.enter_context(_secured(sock, own, server=False))
                    sockets[other].sendall(_HELLO.pack(door.key.encode(), rank))
                while awaited := set(range(rank + 1, len(seating.doors))) - sockets.keys():
                    self._listener.settimeout(_seconds_left(deadline))
                    sock = self._listener.accept()[0]
                    sock.settimeout(_seconds_left(deadline) / 2)
                    with contextlib.suppress(OSError):  # a stranger, or a rank of an earlier attempt
                        sock = unless_met.enter_context(_secured(sock, own, server=True))
                        if (caller := self._caller(sock)) in awaited:
                            sockets[caller] = sock
                    if sock not in sockets.values():
                        sock.close()
                unless_met.pop_all()
        except OSError as error:
            raise LayerlineError(
                SHARD_LOST, f"the ranks of a team cannot connect to each other: {error}"
            ) from None
        others = [sockets[other] for other in sorted(sockets)]
        return SocketMesh(rank, others, _TCP_TIMEOUT_FACTOR * seconds, needs_gloo=not current)

    def _caller(self, sock: socket.socket) -> int:
        """Its rank, or -1 if it lacks the key."""
        hello = b""
        while len(hello) < _HELLO.size:
            if not (more := sock.recv(_HELLO.size - len(hello))):
                return -1
            hello += more
        key, rank = _HELLO.unpack(hello)
        return int(rank) if secrets.compare_digest(key, self._key.encode()) else -1


def listener_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=host == "::")


def _secured(sock: socket.socket, own: tls.Certificates | None, *, server: bool) -> socket.socket:
    """Takes `line` over, and closes it unless the other end proves to be a shard."""
    if own is None:
        return sock
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or the hello would wait for a delayed ACK
    secured = tls.context_for(own, server=server).wrap_socket(sock, server_side=server)
    if tls.peer_role(secured) != "shard":
        secured.close()
        raise ConnectionError("the other end is no shard")
    return secured


def _seconds_left(deadline: float) -> float:
    return max(1e-3, deadline - time.monotonic())
