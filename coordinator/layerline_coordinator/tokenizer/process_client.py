"""A tokenizer, and the grammars over its tokens, in a process of its own.

The library holds the GIL for as long as it builds a vocabulary, which can be seconds. In the coordinator's
process that would stop every stream whenever an upgrade brings a new one.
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

_MARSHAL_VERSION = 2  # the last that writes equal values alike
_in_use: weakref.WeakValueDictionary[bytes, "TokenizerClient"] = weakref.WeakValueDictionary()


class _TokenizerProcess:
    def __init__(self, recipe: Sequence[bytes]) -> None:
        self._first, theirs = Pipe()
        command = [
            sys.executable,
            "-P",
            "-m",
            "layerline_coordinator.tokenizer.process",
            str(theirs.fileno()),
        ]
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the parent. It ends when the parent does.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        weakref.finalize(self, _end, self._process)
        self._idle: list[Connection] = []
        for part in recipe:
            self._first.send_bytes(part)
        self.lexicon: dict[str, Any] = _unless_refused(self._first.recv())

    def call(self, method: str, *arguments: object) -> Any:
        """Each caller has a line of its own, and so waits for no other."""
        try:
            line = self._idle.pop()
        except IndexError:
            line, theirs = Pipe()
            with theirs:
                send_handle(self._first, theirs.fileno(), self._process.pid)
        line.send((method, *arguments))
        reply = line.recv()
        self._idle.append(line)
        return _unless_refused(reply)


class TokenizerClient(TokenTable):
    """Call its methods in a thread: they wait for the other process, and for a new one if that has died."""

    def __init__(self, recipe: Sequence[bytes]) -> None:
        self._recipe = recipe
        self._restarting = threading.Lock()
        try:
            self._host = _TokenizerProcess(recipe)
        except (EOFError, OSError):
            raise _died() from None
        super().__init__(**self._host.lexicon)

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

    def compute_masks(self, questions: Sequence[MaskRequest]) -> list[MaskResult | Problem | None]:
        return list(self._call("compute_masks", questions))

    def forget_matchers(self, keys: Sequence[int]) -> None:
        self._call("forget", keys)

    def _call(self, method: str, *arguments: object) -> Any:
        host = self._host
        with contextlib.suppress(EOFError, OSError):
            return host.call(method, *arguments)
        try:
            with self._restarting:
                if self._host is host:
                    self._host = _TokenizerProcess(self._recipe)
            return self._host.call(method, *arguments)
        except (EOFError, OSError):
            raise _died() from None


def open_tokenizer(metadata: Mapping[str, Any], supplied: SuppliedFiles, embeddings: int) -> TokenizerClient:
    """Models with the same vocabulary and tokenizer files share one."""
    # Only Phi-3 is told by its name, which would keep any other models from sharing.
    wanted = (KEY_PREFIX, "general.name", "general.architecture") if is_phi3(metadata) else KEY_PREFIX
    keys = [key for key in sorted(metadata) if key.startswith(wanted)]
    files = {kind: supplied[kind] for kind in ("tokenizer", "tokenizer_config") if kind in supplied}
    # Value by value, so that the GIL is held only briefly.
    values = [(key, marshal.dumps(metadata[key], _MARSHAL_VERSION)) for key in keys]
    recipe = [marshal.dumps(part, _MARSHAL_VERSION) for part in (values, files, embeddings)]
    digest = b"".join(hashlib.sha256(part).digest() for part in recipe)
    tokenizer = _in_use[digest] = _in_use.get(digest) or TokenizerClient(recipe)
    return tokenizer


def _unless_refused(reply: Any) -> Any:
    if isinstance(reply, Problem):
        raise LayerlineError(reply.reason, reply.message)
    return reply


def _died() -> LayerlineError:
    return LayerlineError(
        "OutOfMemory", "the tokenizer's process was ended; the coordinator may need more memory"
    )


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
