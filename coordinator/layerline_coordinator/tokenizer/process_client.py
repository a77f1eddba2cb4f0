"""Starts and calls the child process that holds a tokenizer and the grammars over its tokens.

The `tokenizers` library holds the GIL for as long as it builds a vocabulary, which can be seconds. In the
coordinator's process that would stop every stream whenever an upgrade brings a new one.
"""

import contextlib
import hashlib
import marshal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from layerline.errors import LayerlineError, Problem
from layerline_coordinator.structured_output.compiled_grammar import MaskRequest, MaskResult, ScopedGrammar
from layerline_coordinator.structured_output.grammar_cache import CompileEffort
from layerline_coordinator.tokenizer.gguf_vocabulary import KEY_PREFIX, is_phi3
from layerline_coordinator.tokenizer.supplied_files import SuppliedFiles
from layerline_coordinator.tokenizer.token_table import TokenOffsets, TokenTable

_MARSHAL_VERSION = 2  # This is the last version that always writes equal values as equal bytes.
_in_use: weakref.WeakValueDictionary[bytes, "TokenizerClient"] = weakref.WeakValueDictionary()


class _TokenizerProcess:
    """Owns one child process, which builds its tokenizer from `recipe` and is killed when this is dropped."""

    def __init__(self, recipe: Sequence[bytes]) -> None:
        self._control, theirs = Pipe()
        command = [
            sys.executable,
            "-P",
            "-m",
            "layerline_coordinator.tokenizer.process",
            str(theirs.fileno()),
        ]
        with theirs:
            # It has its own session, so that Ctrl-C reaches only the parent. It ends when the parent does.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        weakref.finalize(self, _kill, self._process)
        self._idle: list[Connection] = []
        for part in recipe:
            self._control.send_bytes(part)
        self.token_table: dict[str, Any] = _raise_if_problem(self._control.recv())

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method in the process. Each caller has its own connection, and so waits for no other."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection, theirs = Pipe()
            with theirs:
                send_handle(self._control, theirs.fileno(), self._process.pid)
        connection.send((method, *arguments))
        reply = connection.recv()
        self._idle.append(connection)
        return _raise_if_problem(reply)


class TokenizerClient(TokenTable):
    """Offers the methods of a `Tokenizer` and a `GrammarCache` that live in a child process.

    Call them in a thread, because they wait for that process, and for a new one if it has died.
    """

    def __init__(self, recipe: Sequence[bytes]) -> None:
        self._recipe = recipe
        self._restart_lock = threading.Lock()
        try:
            self._host = _TokenizerProcess(recipe)
        except (EOFError, OSError):
            raise _died() from None
        super().__init__(**self._host.token_table)

    def encode_prompt(self, text: str, literal: Sequence[int] = ()) -> list[int]:
        return list(self._call("encode_prompt", text, literal))

    def encode_sequel(self, text: str) -> list[int]:
        return list(self._call("encode_sequel", text))

    def locate(self, text: str, literal: Sequence[int] = ()) -> TokenOffsets:
        return TokenOffsets(*self._call("locate", text, literal))

    def reach(self, text: str, tokens: int) -> int:
        return int(self._call("reach", text, tokens))

    def check_grammar(self, grammar: ScopedGrammar, effort: CompileEffort) -> bool:
        return bool(self._call("check", grammar, effort))

    def compute_masks(self, requests: Sequence[MaskRequest]) -> list[MaskResult | Problem | None]:
        return list(self._call("compute_masks", requests))

    def forget_matchers(self, keys: Sequence[int]) -> None:
        self._call("forget", keys)

    def _call(self, method: str, *arguments: object) -> Any:
        """Calls the process, and if that has died, starts a new one and calls once more."""
        process = self._host
        with contextlib.suppress(EOFError, OSError):
            return process.call(method, *arguments)
        try:
            with self._restart_lock:
                if self._host is process:
                    self._host = _TokenizerProcess(self._recipe)
            return self._host.call(method, *arguments)
        except (EOFError, OSError):
            raise _died() from None


def open_tokenizer(metadata: Mapping[str, Any], supplied: SuppliedFiles, embeddings: int) -> TokenizerClient:
    """Returns a model's tokenizer. Models with the same vocabulary and tokenizer files share one."""
    # Only Phi-3 is recognised by its name. Passing the name of any other model would keep it from sharing.
    wanted = (KEY_PREFIX, "general.name", "general.architecture") if is_phi3(metadata) else KEY_PREFIX
    keys = [key for key in sorted(metadata) if key.startswith(wanted)]
    files = {kind: supplied[kind] for kind in ("tokenizer", "tokenizer_config") if kind in supplied}
    # The values are serialised one by one, so that the GIL is held only briefly.
    values = [(key, marshal.dumps(metadata[key], _MARSHAL_VERSION)) for key in keys]
    recipe = [marshal.dumps(part, _MARSHAL_VERSION) for part in (values, files, embeddings)]
    digest = b"".join(hashlib.sha256(part).digest() for part in recipe)
    tokenizer = _in_use[digest] = _in_use.get(digest) or TokenizerClient(recipe)
    return tokenizer


def _raise_if_problem(reply: Any) -> Any:
    if isinstance(reply, Problem):
        raise LayerlineError(reply.reason, reply.message)
    return reply


def _died() -> LayerlineError:
    return LayerlineError(
        "OutOfMemory", "the tokenizer's process was ended; the coordinator may need more memory"
    )


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
