"""Runs a `Tokenizer` and a `GrammarCache` as a child process of the coordinator.

Its argument is a socket, which brings a vocabulary and then more sockets. It serves the calls on each of
those in a thread.
"""

import marshal
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from layerline.errors import LayerlineError
from layerline.priority import lower_thread_priority
from layerline_coordinator.structured_output.grammar_cache import GrammarCache
from layerline_coordinator.tokenizer.token_table import TokenTable
from layerline_coordinator.tokenizer.tokenizer import Tokenizer

# llguidance follows a chain of references by recursion. Only the part of a stack in use takes memory.
_STACK_BYTES = 256 << 20


def _build(connection: Connection) -> Tokenizer:
    metadata, supplied, embeddings = (marshal.loads(connection.recv_bytes()) for _ in range(3))
    return Tokenizer({key: marshal.loads(value) for key, value in metadata}, supplied, embeddings)


def _serve_calls(methods: Mapping[str, Callable[..., object]], connection: Connection) -> None:
    with connection, suppress(EOFError, OSError):  # Either error means that the coordinator has gone.
        while True:
            name, *arguments = connection.recv()
            try:
                connection.send(methods[name](*arguments))
            except LayerlineError as error:
                connection.send(error.problem)


def main() -> None:
    control = Connection(int(sys.argv[1]))
    try:
        with ThreadPoolExecutor(1, initializer=lower_thread_priority) as background:
            tokenizer = background.submit(_build, control).result()
    except LayerlineError as error:
        control.send(error.problem)
        return
    control.send({field.name: getattr(tokenizer, field.name) for field in fields(TokenTable)})
    grammars = GrammarCache(tokenizer)
    offered: list[Callable[..., object]] = [
        tokenizer.encode_prompt,
        tokenizer.encode_sequel,
        tokenizer.locate,
    ]
    offered += [tokenizer.reach, grammars.check, grammars.compute_masks, grammars.forget]
    methods = {method.__name__: method for method in offered}
    threading.stack_size(_STACK_BYTES)
    while True:
        threading.Thread(
            target=_serve_calls, args=(methods, Connection(recv_handle(control))), daemon=True
        ).start()


if __name__ == "__main__":
    # With the library's own thread pool, a short text would queue behind a long one.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, OSError):
        main()
