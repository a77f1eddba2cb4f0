"""Starts and supervises a process for each of a shard's devices but the first.

With a process to each device, a device's fault or long step does not affect the others.
"""

import logging
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from layerline.errors import LayerlineError
from layerline_shard.distributed.pod_mailboxes import open_mailboxes
from layerline_shard.server.launch_config import LaunchConfig

log = logging.getLogger(__name__)
# Each worker's port is fixed, so that a restarted worker can rejoin without the operator. The ports are far
# apart, to leave the neighbouring numbers to other shards on the same machine.
_PORT_STEP = 100
_RESTART_SECONDS = 5.0
_ENTRY_MODULE = "layerline_shard.server.device_worker_main"


class DeviceWorkers:
    """The child processes that serve `devices`, each as a shard of its own. They start with this object."""

    def __init__(self, first: LaunchConfig, devices: Sequence[str]) -> None:
        self.ports = tuple(first.port + _PORT_STEP * number for number in range(1, len(devices) + 1))
        if devices and not (first.port and self.ports[-1] < 1 << 16):
            raise LayerlineError(
                "InvalidSpec",
                f"{len(devices) + 1} devices need a --port from 1 to {65535 - _PORT_STEP * len(devices)}",
            )
        views = open_mailboxes([first.device, *devices]) if devices else []
        self.mailboxes = views[0] if views else None  # this process's own
        self._launches = [
            first.model_copy(update={"device": device, "port": port, "mailboxes": mailboxes})
            for device, port, mailboxes in zip(devices, self.ports, views[1:], strict=True)
        ]
        self._running = [(_start(launch), time.monotonic()) for launch in self._launches]
        self._stopping = False

    @property
    def alive(self) -> bool:
        return any(process.poll() is None for process, _ in self._running)

    def supervise(self, *, stopping: bool) -> None:
        """Restarts any worker that has exited or, once `stopping`, sends each a single SIGTERM."""
        for index, (process, started) in enumerate(self._running):
            if stopping and not self._stopping:
                process.send_signal(signal.SIGTERM)
            elif (
                not stopping and process.poll() is not None and time.monotonic() - started > _RESTART_SECONDS
            ):
                log.warning(
                    "the process for %s ended with %d", self._launches[index].device, process.returncode
                )
                self._running[index] = _start(self._launches[index]), time.monotonic()
        self._stopping = stopping


def _start(launch: LaunchConfig) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", _ENTRY_MODULE, launch.model_dump_json()]
    inherited = launch.mailboxes.descriptors if launch.mailboxes else ()
    # The worker gets its own session, so that a signal to the whole process group does not reach it twice.
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, pass_fds=inherited)
