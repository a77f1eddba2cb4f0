"""Accepts the source's connections, each on its own thread, as mutual TLS or plain HTTP on one port.

This uses `http.server` because a thread for each connection lets a transfer be read, encrypted and sent at a
low priority and on any core, while status requests keep the normal priority. uvicorn would encrypt and send
everything on one thread. It also cannot mix TLS and plain HTTP on a port, or tell an app the client's role.
"""

import contextlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from layerline.errors import LayerlineError
from layerline.rpc import tls

_TLS_HANDSHAKE = b"\x16"  # the first byte that a TLS client sends
_REQUEST_SECONDS = 10.0
_MAX_UNSENT_BYTES = 256 << 10
_MAX_PENDING_CONNECTIONS = 256  # as when 16 shards start to load at once, with 16 connections each


class Listener(ThreadingHTTPServer):
    """An HTTP server that silent clients cannot run out of threads or descriptors.

    A client has a few seconds in all for its handshake and its request. If too many have not sent a request
    yet, the oldest is cut off. A handler must call `request_received` once it has the request.
    """

    request_queue_size = 1024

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
        # Each connection inherits this. Without it, the kernel queues megabytes for each slow reader.
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        self.certificates = certificates
        # Each thread's connection and its deadline, oldest first, until its request has come.
        self._pending: dict[int, tuple[socket.socket, float]] = {}
        self._lock = threading.Lock()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serves one connection. It runs on that connection's thread, so a slow handshake delays no other."""
        with self._lock:
            self._pending[threading.get_ident()] = request, time.monotonic() + _REQUEST_SECONDS
        self.service_actions()
        try:
            # Probes and cancelled loads hang up, and clients without our certificates fail the handshake.
            with contextlib.suppress(OSError), self._with_tls_if_asked(request) as connection:
                super().finish_request(connection, client_address)
        finally:
            self.request_received()

    def request_received(self) -> None:
        """Lifts the deadline from this thread's connection."""
        with self._lock:
            self._pending.pop(threading.get_ident(), None)

    def service_actions(self) -> None:
        """Cuts off the connections that are overdue or too many. `serve_forever` calls it at every turn."""
        with self._lock:
            for thread, (request, deadline) in list(self._pending.items()):
                if len(self._pending) > _MAX_PENDING_CONNECTIONS or deadline < time.monotonic():
                    del self._pending[thread]
                    with contextlib.suppress(OSError):
                        request.shutdown(socket.SHUT_RDWR)

    def _with_tls_if_asked(self, request: socket.socket) -> contextlib.AbstractContextManager[socket.socket]:
        if request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE and (own := self.certificates()):
            # Wrapping takes a socket over, and the original must still be there to cut the client off.
            return tls.context_for(own, server=True).wrap_socket(request.dup(), server_side=True)
        return contextlib.nullcontext(request)
