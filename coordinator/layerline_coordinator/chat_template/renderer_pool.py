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
    """The message says why, to follow a colon."""


class TemplateRaised(TemplateFailed):
    """The template itself raised an error, and passed no limit."""


class _Renderer:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C reaches only the parent. It ends when the parent does.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "layerline_coordinator.chat_template.sandboxed_renderer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def ask(self, request: bytes) -> bytes:
        """Less than a line, if the process has ended."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        return self.process.stdout.readline()

    def close(self) -> int:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()
        return self.process.wait()


_idle: list[_Renderer] = []
_room = threading.Semaphore(_MAX_PROCESSES)


def run_template(source: str, variables: Mapping[str, Any] | None) -> str:
    """Blocks, without the GIL. With no variables, it only compiles the template."""
    try:
        request = json.dumps({"source": source, "variables": variables, "seconds": CPU_SECONDS}) + "\n"
    except RecursionError:
        raise TemplateFailed("they are nested too deeply") from None
    with _room:
        answer = json.loads(_ask(request.encode()))
    if "problem" in answer:
        raise (TemplateFailed if "limit" in answer else TemplateRaised)(answer["problem"])
    return str(answer["text"])


def _ask(request: bytes) -> bytes:
    while True:
        try:
            renderer, is_new = _idle.pop(), False
        except IndexError:
            renderer, is_new = _Renderer(), True
        answer = renderer.ask(request)
        if answer.endswith(b"\n"):
            _idle.append(renderer)
            return answer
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
