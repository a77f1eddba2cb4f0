"""Keeps the compiled grammars, and finds each answer's matcher. It lives in the tokenizer's process."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from llguidance import LLTokenizer, TokenizerWrapper

from layerline.errors import LayerlineError, Problem
from layerline_coordinator.structured_output.compiled_grammar import (
    CompiledGrammar,
    MaskRequest,
    MaskResult,
    ScopedGrammar,
)
from layerline_coordinator.structured_output.forked_grammar import ForkedGrammar

if TYPE_CHECKING:
    from layerline_coordinator.tokenizer.tokenizer import Tokenizer

_SPECIAL_MARK = b"\xff"  # llguidance's
_KEPT_GRAMMARS = 16
_TRIAL_CPU_SECONDS = 0.5
_TRIAL_SECONDS = 10.0
_POLL_SECONDS = 0.05
# What a text in the middle of another is encoded after, where a tokenizer would put a space before it.
_LEAD = "\x02"

CompileEffort = Literal["look up", "try briefly", "go on", "give up"]


class _Vocabulary:
    """As `TokenizerWrapper` reads it. Forced text is then cut into the tokens that the model knows it by."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer") -> None:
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
        return [self._bytes[byte] for byte in text if byte in self._bytes]  # a normalizer changed it


class GrammarCache:
    """Compiles grammars as far as it is told to, and gives the masks of the answers under them."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._building = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._keeping = threading.Lock()
        self._kept: OrderedDict[ScopedGrammar, CompiledGrammar | ForkedGrammar] = OrderedDict()
        self._compiling: dict[ScopedGrammar, ForkedGrammar] = {}
        self._live: dict[int, CompiledGrammar | ForkedGrammar] = {}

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

    def compute_masks(self, questions: Sequence[MaskRequest]) -> list[MaskResult | Problem | None]:
        """None for a matcher that is not known, or a grammar that is not compiled."""
        answers: list[MaskResult | Problem | None] = []
        for question in questions:
            if question.grammar and (found := self._find(question.grammar)):
                self._live[question.key] = found
            try:
                compiled = self._live.get(question.key)
                answers.append(compiled.compute_masks(question) if compiled else None)
            except LayerlineError as error:
                answers.append(error.problem)
        return answers

    def forget(self, keys: Sequence[int]) -> None:
        for key in keys:
            if compiled := self._live.pop(key, None):
                compiled.forget(key)

    def _try_briefly(self, grammar: ScopedGrammar) -> None:
        """What the fork compiled quickly is compiled again here, which saves keeping a process for it."""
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
        forked = self._compiling.pop(grammar, None) or ForkedGrammar(self._built_vocabulary(), grammar.text)
        try:
            if forked.wait(_POLL_SECONDS):
                self._keep(grammar, forked)
            else:
                self._compiling[grammar] = forked
        except (EOFError, OSError):
            raise LayerlineError("InvalidRequest", "the schema or grammar is too much to compile") from None

    def _find(self, grammar: ScopedGrammar) -> CompiledGrammar | ForkedGrammar | None:
        with self._keeping:
            found = self._kept.pop(grammar, None)
            if found is None or (isinstance(found, ForkedGrammar) and not found.close.alive):
                return None
            self._kept[grammar] = found
            return found

    def _keep(self, grammar: ScopedGrammar, compiled: CompiledGrammar | ForkedGrammar) -> None:
        with self._keeping:
            self._kept[grammar] = compiled
            if len(self._kept) > _KEPT_GRAMMARS:
                self._kept.popitem(last=False)

    def _built_vocabulary(self) -> LLTokenizer:
        """Only once it is needed: it takes time and memory."""
        if not self._tokenizer.stop_ids:
            raise LayerlineError("InvalidRequest", "a grammar needs a model that has an end token")
        with self._building:
            if self._vocabulary is None:
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer))
                self._vocabulary = LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stop_ids))
            return self._vocabulary
