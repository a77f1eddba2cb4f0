"""Caches compiled grammars, and finds each sequence's matcher. It lives in the tokenizer's process."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, Protocol

from llguidance import LLTokenizer, TokenizerWrapper

from layerline.errors import LayerlineError, Problem
from layerline_coordinator.structured_output.compiled_grammar import (
    CompiledGrammar,
    MaskRequest,
    MaskResult,
    ScopedGrammar,
)
from layerline_coordinator.structured_output.forked_grammar import ForkedGrammar

_SPECIAL_MARK = b"\xff"  # llguidance knows a special token by this prefix.
_KEPT_GRAMMARS = 16
_TRIAL_CPU_SECONDS = 0.5
_TRIAL_SECONDS = 10.0
_POLL_SECONDS = 0.05
# A text from the middle of another is encoded after this, where a tokenizer would put a space before it.
_LEAD = "\x02"

CompileEffort = Literal["look up", "try briefly", "go on", "give up"]


class GrammarTokenizer(Protocol):
    """Names the parts of a `Tokenizer` that grammars need."""

    spellings: Sequence[bytes]
    controls: Mapping[str, int]
    stop_ids: Collection[int]
    adds_space_prefix: bool

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]: ...


class _Vocabulary:
    """Presents a tokenizer as llguidance's `TokenizerWrapper` reads it.

    Because it can encode, text that a grammar forces is cut into the tokens that the model knows it by.
    """

    bos_token_id = None

    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = list(tokenizer.spellings)
        for text, token in tokenizer.controls.items():
            self.tokens[token] = _SPECIAL_MARK + text.encode()
        for token in set(tokenizer.stop_ids) - set(tokenizer.controls.values()):
            self.tokens[token] = _SPECIAL_MARK + self.tokens[token]
        self._bytes = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}
        self._lead = _LEAD if tokenizer.adds_space_prefix else ""
        self._skipped = len(tokenizer.encode(self._lead, add_special=False, parse_special=False))

    def __call__(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode(self._lead + text.decode(), add_special=False, parse_special=False)
        if b"".join(self.tokens[token] for token in ids[self._skipped :]) == text:
            return ids[self._skipped :]
        # A normalizer changed the text, so it is spelled byte by byte.
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def build_vocabulary(tokenizer: GrammarTokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), eos_token=sorted(tokenizer.stop_ids))


class GrammarCache:
    """Compiles grammars with as much effort as it is told to, and computes the masks of their sequences."""

    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._cache_lock = threading.Lock()
        self._kept: OrderedDict[ScopedGrammar, CompiledGrammar | ForkedGrammar] = OrderedDict()
        self._compiling: dict[ScopedGrammar, ForkedGrammar] = {}
        self._by_matcher: dict[int, CompiledGrammar | ForkedGrammar] = {}

    def check(self, grammar: ScopedGrammar, effort: CompileEffort) -> bool:
        """Returns soon, with whether the grammar is compiled, or raises what is wrong with it.

        After "go on" the work continues in the background, until it is done or told to "give up". Those two
        must come from one thread at a time.
        """
        if effort == "give up":
            self._compiling.pop(grammar, None)
        elif effort == "try briefly" and not self._find(grammar):
            self._try_briefly(grammar)
        elif effort == "go on" and not self._find(grammar):
            self._go_on(grammar)
        return self._find(grammar) is not None

    def compute_masks(self, requests: Sequence[MaskRequest]) -> list[MaskResult | Problem | None]:
        """Returns each request's masks or problem, or None if its matcher or its grammar is not known."""
        results: list[MaskResult | Problem | None] = []
        for request in requests:
            if request.grammar and (found := self._find(request.grammar)):
                self._by_matcher[request.key] = found
            try:
                compiled = self._by_matcher.get(request.key)
                results.append(compiled.compute_masks(request) if compiled else None)
            except LayerlineError as error:
                results.append(error.problem)
        return results

    def forget(self, keys: Sequence[int]) -> None:
        """Drops the matchers with these keys."""
        for key in keys:
            if compiled := self._by_matcher.pop(key, None):
                compiled.forget(key)

    def _try_briefly(self, grammar: ScopedGrammar) -> None:
        """Compiles the grammar if a fork with a small CPU budget can.

        What the fork compiled quickly is compiled again here, which saves keeping a process for it.
        """
        vocabulary = self._built_vocabulary()
        trial = ForkedGrammar(vocabulary, grammar.text, _TRIAL_CPU_SECONDS)
        try:
            text = trial.wait(_TRIAL_SECONDS)
        except (EOFError, OSError):
            return
        finally:
            trial.close()
        if text:
            self._keep(grammar, CompiledGrammar(vocabulary, text))

    def _go_on(self, grammar: ScopedGrammar) -> None:
        """Starts compiling in a fork with no CPU budget, or polls the fork that is at it."""
        forked = self._compiling.pop(grammar, None) or ForkedGrammar(self._built_vocabulary(), grammar.text)
        try:
            if forked.wait(_POLL_SECONDS):
                self._keep(grammar, forked)
            else:
                self._compiling[grammar] = forked
        except (EOFError, OSError):
            raise LayerlineError("InvalidRequest", "the schema or grammar is too much to compile") from None

    def _find(self, grammar: ScopedGrammar) -> CompiledGrammar | ForkedGrammar | None:
        with self._cache_lock:
            found = self._kept.pop(grammar, None)
            if found is None or (isinstance(found, ForkedGrammar) and not found.close.alive):
                return None
            self._kept[grammar] = found
            return found

    def _keep(self, grammar: ScopedGrammar, compiled: CompiledGrammar | ForkedGrammar) -> None:
        with self._cache_lock:
            self._kept[grammar] = compiled
            if len(self._kept) > _KEPT_GRAMMARS:
                self._kept.popitem(last=False)

    def _built_vocabulary(self) -> LLTokenizer:
        """Returns llguidance's tokenizer, which is built at first use because it takes time and memory."""
        if not self._tokenizer.stop_ids:
            raise LayerlineError("InvalidRequest", "a grammar needs a model that has an end token")
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = build_vocabulary(self._tokenizer)
            return self._vocabulary
