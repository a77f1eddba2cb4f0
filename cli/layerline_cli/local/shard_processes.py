"""Starts local shard processes, and restarts any that ends. They answer only their parent and each other."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from subprocess import DEVNULL
from typing import Self

from layerline.control.desired_state import Member
from layerline.errors import LayerlineError
from layerline.rpc.tls import Certificates, Role
from layerline_cli.extras import require_extra

_RESTART_SECONDS = 2.0
_VALIDITY = timedelta(days=36_500)  # The keys end with the command, however long that runs.


class _ShardProcess:
    """The parent's view of one child shard, which it knows only through a socket pair."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.address: str | None = None
        self.started = time.monotonic()
        self.socket, self.child_socket = socket.socketpair()
        self.socket.setblocking(False)
        self._received = b""

    def pid_and_port(self) -> list[int] | None:
        """Returns as much of the two as the child has reported, or None once it has ended."""
        try:
            while more := self.socket.recv(64):
                self._received += more
        except BlockingIOError:
            return list(map(int, self._received.split(b"\n")[:-1]))
        except ConnectionError:  # It ended before it had read its certificates.
            pass
        return None

    def stop(self) -> None:
        if numbers := self.pid_and_port():
            with contextlib.suppress(ProcessLookupError):
                os.kill(numbers[0], signal.SIGKILL)  # A frozen child would not see its socket close.
        self.socket.close()


class ShardProcesses:
    """The child shards of one command. They start when it is created, and are killed when it exits."""

    def __init__(self, count: int, threads: int | None, devices: Sequence[str]) -> None:
        if count:
            require_extra("shard", "torch")
        self._probe_threads = threads or max(1, (os.cpu_count() or 1) // max(1, count))
        self._children = [
            _ShardProcess(f"shard-{index}", devices[index % len(devices)]) for index in range(count)
        ]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._have_listened: set[str] = set()
        # Elsewhere the system's libraries do not survive a fork.
        together = max(1, count) if sys.platform == "linux" else 1
        for first in range(0, count, together):
            self._start(self._children[first : first + together])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.stop()
        for process in self._processes:
            process.kill()
            process.wait()

    @cached_property
    def certificates(self) -> dict[Role, Certificates]:
        """The certificates of an authority that exists for this one command, and only in memory."""
        # The import is slow, and the children should not wait for it to be started.
        from layerline.rpc.certificate_authority import issue

        return issue("local", validity=_VALIDITY)

    def members(self) -> tuple[Member, ...]:
        """Lists the children, and restarts those that ended. Raises if one ended before it ever listened."""
        self._processes = [process for process in self._processes if process.poll() is None]
        return tuple(map(self._member, range(len(self._children))))

    def _member(self, index: int) -> Member:
        child = self._children[index]
        match child.pid_and_port():
            case [_, port]:
                self._have_listened.add(child.name)
                child.address = f"127.0.0.1:{port}"
            case None if child.name not in self._have_listened:
                raise LayerlineError("ShardFailed", f"{child.name} ended as it started")
            case None if time.monotonic() - child.started > _RESTART_SECONDS:
                child.stop()
                child = self._children[index] = _ShardProcess(child.name, child.device)
                self._start([child])
        return Member(name=child.name, address=child.address)

    def _start(self, children: list[_ShardProcess]) -> None:
        descriptors = [child.child_socket.fileno() for child in children]
        arguments = map(
            str, [self._probe_threads, *(f"{c.child_socket.fileno()}={c.device}" for c in children)]
        )
        command = [sys.executable, "-P", "-m", "layerline_cli.local.shard_main", *arguments]
        # The child gets its own session, so that Ctrl-C reaches only the parent, which then ends it.
        self._processes.append(
            subprocess.Popen(
                command, stdin=DEVNULL, stdout=DEVNULL, pass_fds=descriptors, start_new_session=True
            )
        )
        for child in children:
            child.child_socket.close()
            with contextlib.suppress(ConnectionError):  # It has ended, which the next poll will show.
                child.socket.sendall(self.certificates["shard"].model_dump_json().encode() + b"\n")
