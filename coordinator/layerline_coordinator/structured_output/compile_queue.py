"""Decides whose grammar is compiled next, so that a large grammar keeps no small one waiting."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Protocol

from layerline_coordinator.interface.output_format import OutputConstraint
from layerline_coordinator.structured_output.compiled_grammar import ScopedGrammar
from layerline_coordinator.structured_output.grammar_cache import CompileEffort

# A grammar lets shorter ones pass it for one second per this many characters, so it cannot starve.
_CHARACTERS_PER_SECOND = 4096
_SHORT_GRAMMAR_CHARACTERS = 4096


class GrammarCompiler(Protocol):
    """Runs `GrammarCache.check` in the tokenizer's process, and blocks until it returns."""

    def check_grammar(self, grammar: ScopedGrammar, effort: CompileEffort) -> bool: ...


class _Lane:
    """Limits how many grammars compile at once. Clients take turns, each with its shortest grammar first."""

    def __init__(self, places: int, places_per_client: int) -> None:
        self._places, self._places_per_client = places, places_per_client
        self._waiting: dict[asyncio.Event, tuple[str, float]] = {}
        self._taken: Counter[str] = Counter()
        self._last_turn: dict[str, int] = {}
        self._turns = itertools.count(1)

    @asynccontextmanager
    async def place(self, grammar: ScopedGrammar) -> AsyncIterator[None]:
        """Waits for the grammar's turn, and holds a place in the lane while the block runs."""
        admitted = asyncio.Event()
        self._waiting[admitted] = (
            grammar.client,
            time.monotonic() + len(grammar.text) / _CHARACTERS_PER_SECOND,
        )
        self._admit()
        try:
            await admitted.wait()
            yield
        finally:
            if not self._waiting.pop(admitted, None):
                self._taken[grammar.client] -= 1
                self._admit()

    def _admit(self) -> None:
        ranks = {
            admitted: (self._last_turn.get(client, 0), due)
            for admitted, (client, due) in self._waiting.items()
            if self._taken[client] < self._places_per_client
        }
        if ranks and self._taken.total() < self._places:
            admitted = min(ranks, key=ranks.__getitem__)
            client, _ = self._waiting.pop(admitted)
            self._taken[client] += 1
            self._last_turn[client] = next(self._turns)
            admitted.set()


_quick_lane, _slow_lane = _Lane(2, 2), _Lane(2, 1)
_lookups, _trials = ThreadPoolExecutor(2, "grammar-lookup"), ThreadPoolExecutor(2, "grammar-trial")
# This pool has one thread, so that no "give up" overtakes the "go on" that it is to end.
_polls = ThreadPoolExecutor(1, "grammar-poll")
_long_grammars = ThreadPoolExecutor(1, "grammar-text")


async def write_grammar(constraint: OutputConstraint | None, write: Callable[[], str | None]) -> str | None:
    """Calls `write` in a thread. GBNF is converted in Python, so long grammars wait only for each other."""
    is_long = (
        constraint and constraint.kind == "grammar" and len(constraint.value) > _SHORT_GRAMMAR_CHARACTERS
    )
    return await asyncio.get_running_loop().run_in_executor(_long_grammars if is_long else None, write)


async def check_grammar(
    compiler: GrammarCompiler, grammar: ScopedGrammar, wanted: Callable[[], bool] = lambda: True
) -> None:
    """Compiles a grammar for the sequences that will use it, or raises what is wrong with it.

    The work stops when this is cancelled, or when `wanted` returns False.
    """

    async def check(pool: Executor, effort: CompileEffort) -> bool:
        loop = asyncio.get_running_loop()
        return not wanted() or await loop.run_in_executor(pool, compiler.check_grammar, grammar, effort)

    if await check(_lookups, "look up"):
        return
    async with _quick_lane.place(grammar):
        if await check(_trials, "try briefly"):
            return
    async with _slow_lane.place(grammar):
        try:
            while not await check(_polls, "go on"):
                pass
        finally:
            _polls.submit(compiler.check_grammar, grammar, "give up")
