"""How the ranks of a team find and admit each other: by a key and, with certificates, under mutual TLS."""

import contextlib
import secrets
import socket
import struct
import time

from layerline.errors import SHARD_LOST, LayerlineError
from layerline.protocol.shard_requests import RankConfig, RendezvousAddress
from layerline.rpc import tls
from layerline_shard.distributed.socket_mesh import Mesh

_KEY_BYTES = 16
_HELLO = struct.Struct(f"<{2 * _KEY_BYTES}sH")  # the door's key, and the caller's rank
# Follows the key of a rank that has TLS and needs no gloo. A field of its own would be dropped by a
# coordinator of the release before, whereas a rank of that release just leaves this out of its hello.
_CURRENT = "+tls"
# A rank that is still computing takes no bytes either. One that has died is noticed sooner, in other ways.
_DETECTIONS_OF_PATIENCE = 3


class Doorway:
    """Listens for the higher ranks of one team, on a port of the system's choosing.

    Whether the team is under TLS follows from its doors, which only the coordinator can name. So nothing
    that a caller sends can make a rank settle for plain text.
    """

    def __init__(self, host: str) -> None:
        self._listener = listener_on(host)
        self._key = secrets.token_hex(_KEY_BYTES)
        self.door = RendezvousAddress(port=self._listener.getsockname()[1], key=self._key + _CURRENT)

    def close(self) -> None:
        self._listener.close()

    def meet(self, seating: RankConfig, seconds: float) -> Mesh:
        """Dials the lower ranks and admits the higher. Raises `SHARD_LOST` if that takes over `seconds`."""
        deadline, rank = time.monotonic() + seconds, seating.rank
        current = all(door.key.endswith(_CURRENT) for door in seating.doors)
        own = tls.between_machines() if current else None
        lines: dict[int, socket.socket] = {}
        try:
            with self._listener, contextlib.ExitStack() as unless_met:
                for other, door in enumerate(seating.doors[:rank]):
                    line = socket.create_connection((door.host, door.port), _left(deadline))
                    lines[other] = unless_met.enter_context(_secured(line, own, server=False))
                    lines[other].sendall(_HELLO.pack(door.key.encode(), rank))
                while awaited := set(range(rank + 1, len(seating.doors))) - lines.keys():
                    self._listener.settimeout(_left(deadline))
                    line = self._listener.accept()[0]
                    line.settimeout(_left(deadline) / 2)
                    with contextlib.suppress(OSError):  # a stranger, or a rank of an earlier attempt
                        line = unless_met.enter_context(_secured(line, own, server=True))
                        if (caller := self._caller(line)) in awaited:
                            lines[caller] = line
                    if line not in lines.values():
                        line.close()
                unless_met.pop_all()
        except OSError as error:
            raise LayerlineError(
                SHARD_LOST, f"the ranks of a team cannot connect to each other: {error}"
            ) from None
        others = [lines[other] for other in sorted(lines)]
        return Mesh(rank, others, _DETECTIONS_OF_PATIENCE * seconds, needs_gloo=not current)

    def _caller(self, line: socket.socket) -> int:
        """Its rank, or -1 if it lacks the key."""
        hello = b""
        while len(hello) < _HELLO.size:
            if not (more := line.recv(_HELLO.size - len(hello))):
                return -1
            hello += more
        key, rank = _HELLO.unpack(hello)
        return int(rank) if secrets.compare_digest(key, self._key.encode()) else -1


def listener_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=host == "::")


def _secured(line: socket.socket, own: tls.Certificates | None, *, server: bool) -> socket.socket:
    """Takes `line` over, and closes it unless the other end proves to be a shard."""
    if own is None:
        return line
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or the hello would wait for a delayed ACK
    secured = tls.context_for(own, server=server).wrap_socket(line, server_side=server)
    if tls.peer_role(secured) != "shard":
        secured.close()
        raise ConnectionError("the other end is no shard")
    return secured


def _left(deadline: float) -> float:
    return max(1e-3, deadline - time.monotonic())
