"""Compiles a grammar in a fork of the tokenizer's process, since only a process can be stopped midway.

A compiled grammar cannot be sent back. One that was slow therefore stays in its fork, which computes its
masks too.
"""

import gc
import os
import select
import signal
import threading
import weakref
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from llguidance import LLTokenizer

from layerline.errors import LayerlineError, Problem
from layerline.priority import lower_thread_priority
from layerline_coordinator.structured_output.compiled_grammar import MaskRequest, MaskResult, compile_grammar


class ForkedGrammar:
    """Stands for a `CompiledGrammar` in a process of its own, which is killed when this is dropped."""

    def __init__(self, vocabulary: LLTokenizer, text: str, cpu_seconds: float = 0) -> None:
        """Starts compiling. Unless `cpu_seconds` is 0, the process dies when it has used that much CPU."""
        self._connection, theirs = Pipe()
        self._lock = threading.Lock()
        with theirs:
            if not (child := os.fork()):
                _serve(theirs, vocabulary, text, cpu_seconds)
        self.close = weakref.finalize(self, _kill, os.getpid(), child)

    def wait(self, seconds: float) -> str | None:
        """Returns the grammar's text as it was compiled, or None if it is not compiled in that time.

        Raises `EOFError` if the process has died, and `LayerlineError` if the grammar is invalid.
        """
        return str(self._reply()) if self._connection.poll(seconds) else None

    def compute_masks(self, request: MaskRequest) -> MaskResult | None:
        with self._lock:
            try:
                self._connection.send(request)
                result: MaskResult | None = self._reply()
                return result
            except (EOFError, OSError):
                self.close()
                raise LayerlineError(
                    "GrammarFailed", "the grammar's process was ended; the coordinator may need more memory"
                ) from None

    def forget(self, key: int) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(key)

    def _reply(self) -> Any:
        if isinstance(reply := self._connection.recv(), Problem):
            raise LayerlineError(reply.reason, reply.message)
        return reply


def _serve(connection: Connection, vocabulary: LLTokenizer, text: str, cpu_seconds: float) -> NoReturn:
    """Runs in the fork: compiles the grammar, and then serves mask requests until the parent hangs up."""
    try:
        gc.freeze()  # Otherwise a collection would copy every page that is shared with the parent.
        # The parent's sockets must close when it dies.
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        if cpu_seconds:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        else:
            lower_thread_priority()
            threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
        try:
            compiled = compile_grammar(vocabulary, text)
        except LayerlineError as error:
            connection.send(error.problem)
        else:
            connection.send(compiled.text)
            while True:
                try:
                    if isinstance(request := connection.recv(), MaskRequest):
                        connection.send(compiled.compute_masks(request))
                    else:
                        compiled.forget(request)
                except LayerlineError as error:
                    connection.send(error.problem)
    finally:
        os._exit(0)


def _exit_on_hang_up(connection: Connection) -> None:
    watch = select.poll()
    watch.register(connection, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _kill(parent: int, child: int) -> None:
    if os.getpid() == parent:  # A later fork has a copy of the finalizer, and must not run it.
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
