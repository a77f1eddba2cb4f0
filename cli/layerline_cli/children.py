"""Local shard processes, started again whenever one ends."""

import os
import subprocess
import sys
import time
from typing import Self

from layerline.control import Member
from layerline.errors import LayerlineError
from layerline_cli.extras import require_extra

_RESTART_SECONDS = 2.0


class _Child:
    def __init__(self, name: str, probe_threads: int) -> None:
        self.name = name
        self._probe_threads = probe_threads
        self._ever_listened = False
        self._start()

    def _start(self) -> None:
        self._address: str | None = None
        self._started = time.monotonic()
        # In a session of its own, so that Ctrl-C reaches only the parent, which then ends it.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "layerline_cli.child", str(self._probe_threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.process.stdout
        self._stdout = self.process.stdout
        os.set_blocking(self._stdout.fileno(), False)

    def member(self) -> Member:
        if self.process.poll() is not None:
            if not self._ever_listened:
                raise LayerlineError(
                    "ShardFailed", f"{self.name} ended with status {self.process.returncode}"
                )
            if time.monotonic() - self._started > _RESTART_SECONDS:
                self.stop()
                self._start()
        elif self._address is None and (port := self._stdout.readline()):
            self._address, self._ever_listened = f"127.0.0.1:{int(port)}", True
        return Member(name=self.name, address=self._address)

    def stop(self) -> None:
        with self.process:
            self.process.kill()


class Children:
    def __init__(self, count: int, threads: int | None) -> None:
        if count:
            require_extra("shard", "torch")
        probe_threads = threads or max(1, (os.cpu_count() or 1) // max(1, count))
        self._children = [_Child(f"shard-{index}", probe_threads) for index in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.stop()

    def members(self) -> tuple[Member, ...]:
        return tuple(child.member() for child in self._children)
