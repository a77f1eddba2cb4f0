"""Keeps a few processes that run templates, and replaces those that a template has ended."""

import atexit
import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

CPU_SECONDS = 2.0
_MAX_PROCESSES = 4


class TemplateFailed(Exception):
    """A template could not be run. The message says why, and is worded to follow a colon."""


class TemplateRaised(TemplateFailed):
    """The template itself raised an error, and passed no limit."""


class _Renderer:
    """Owns one process that runs `sandboxed_renderer`."""

    def __init__(self) -> None:
        # It has its own session, so that Ctrl-C reaches only the parent. It ends when the parent does.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "layerline_coordinator.chat_template.sandboxed_renderer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def ask(self, request: bytes) -> bytes:
        """Sends a line and returns the reply, which is less than a whole line if the process has ended."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        return self.process.stdout.readline()

    def close(self) -> int:
        """Kills the process, and returns its exit status."""
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()
        return self.process.wait()


_idle: list[_Renderer] = []
_room = threading.Semaphore(_MAX_PROCESSES)


def run_template(source: str, variables: Mapping[str, Any] | None) -> str:
    """Renders a template in a sandboxed process, or with no variables only compiles it.

    It blocks without holding the GIL, and raises `TemplateFailed`.
    """
    try:
        request = json.dumps({"source": source, "variables": variables, "seconds": CPU_SECONDS}) + "\n"
    except RecursionError:
        raise TemplateFailed("they are nested too deeply") from None
    with _room:
        reply = json.loads(_ask(request.encode()))
    if "problem" in reply:
        raise (TemplateFailed if "limit" in reply else TemplateRaised)(reply["problem"])
    return str(reply["text"])


def _ask(request: bytes) -> bytes:
    while True:
        try:
            renderer, is_new = _idle.pop(), False
        except IndexError:
            renderer, is_new = _Renderer(), True
        reply = renderer.ask(request)
        if reply.endswith(b"\n"):
            _idle.append(renderer)
            return reply
        status = renderer.close()
        if status == -signal.SIGPROF:
            raise TemplateFailed(f"it takes longer than {CPU_SECONDS:g} s")
        # An older process may have been killed while it was idle, through no fault of this request.
        if is_new:
            raise TemplateFailed(f"the process that runs it ended with status {status}")


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
