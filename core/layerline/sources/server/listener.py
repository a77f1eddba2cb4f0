"""Takes the source's connections: each on a thread of its own, under mutual TLS if the caller begins so."""

import contextlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from layerline.errors import LayerlineError
from layerline.rpc import tls

_TLS_HANDSHAKE = b"\x16"  # the first byte that a TLS client sends
_GREETING_SECONDS = 10.0
_MOST_UNHEARD = 64


class Listener(ThreadingHTTPServer):
    """An HTTP server that silent callers cannot run out of threads or descriptors.

    A caller has a few seconds in all for its handshake and its request, and of too many that have sent none
    yet the oldest is cut off. A handler calls `heard` once it has the request.
    """

    request_queue_size = 128

    def __init__(
        self, host: str, port: int, handler: type[BaseHTTPRequestHandler], certificates: tls.CertificateSource
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), handler)
        except OSError as error:
            raise LayerlineError(
                "CannotListen", f"cannot listen on {host}:{port}: {error.strerror}"
            ) from None
        self.certificates = certificates
        self._unheard: dict[int, tuple[socket.socket, float]] = {}  # by thread, with a deadline; oldest first
        self._lock = threading.Lock()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Runs on the connection's own thread, so that a slow handshake holds up no other."""
        with self._lock:
            self._unheard[threading.get_ident()] = request, time.monotonic() + _GREETING_SECONDS
        self.service_actions()
        try:
            # A probe and a load that is called off hang up, and a stranger fails the handshake.
            with contextlib.suppress(OSError), self._as_begun(request) as connection:
                super().finish_request(connection, client_address)
        finally:
            self.heard()

    def heard(self) -> None:
        """Lifts the deadline from this thread's connection."""
        with self._lock:
            self._unheard.pop(threading.get_ident(), None)

    def service_actions(self) -> None:
        """Cuts off those that are overdue or too many. `serve_forever` calls it at every turn."""
        with self._lock:
            for thread, (request, deadline) in list(self._unheard.items()):
                if len(self._unheard) > _MOST_UNHEARD or deadline < time.monotonic():
                    del self._unheard[thread]
                    with contextlib.suppress(OSError):
                        request.shutdown(socket.SHUT_RDWR)

    def _as_begun(self, request: socket.socket) -> contextlib.AbstractContextManager[socket.socket]:
        if request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE and (own := self.certificates()):
            # Wrapping takes a socket over, and the original must still be there to cut the caller off.
            return tls.context_for(own, server=True).wrap_socket(request.dup(), server_side=True)
        return contextlib.nullcontext(request)
