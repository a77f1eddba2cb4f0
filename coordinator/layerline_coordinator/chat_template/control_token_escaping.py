"""Keeps a client's text from becoming control tokens on its way through a chat template.

Before the template runs, a character of each control token that the client spells is swapped for a stand-in.
Afterwards the character is put back, and its position tells the tokenizer that it is ordinary text.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.token_table import PromptText

_BARS = "|\uff5c"
_STAND_INS = range(0xF0000, 0xFFFFE)  # This is Unicode's first plane for private use.
# This matches such a character as it is, as Python prints it in a list, and as JSON escapes it.
_STAND_IN = re.compile(
    r"[\U000f0000-\U000fffff]|\\U000f[0-9a-f]{4}|\\udb[89ab][0-9a-f]\\ud[c-f][0-9a-f]{2}",
)
_NAMED_IN_SOURCE = re.compile(r"""[.'"](\w+)""")
_BRANCHING_DEPTH = 32


class ControlTokenEscaper:
    """Renders one model's template so that only the template itself writes control tokens.

    `controls` are text wherever a client spells them, and `tags` are text in the result of a tool.
    """

    def __init__(self, controls: Collection[str], tags: Collection[str], source: str) -> None:
        self.controls = frozenset(controls) - {""}
        self._control = re.compile(_any_of(self.controls))
        self._start_of_control = re.compile(f"(?={self._control.pattern}).", re.DOTALL)
        self._start_of_tag = re.compile(f"(?={_any_of(tags)}).", re.DOTALL)
        edges = {edge for token in self.controls for edge in (token[0], token[-1])}
        self._brackets = "".join(sorted({*_BARS, *(c for c in edges if not (c.isalnum() or c.isspace()))}))
        # A template could put these words between brackets of its own. Those that it looks for are left out.
        self._words = {self._word_in(token) for token in self.controls} - {""}
        self._words -= set(_NAMED_IN_SOURCE.findall(source))

    def render(self, run: Callable[[dict[str, Any]], str], given: Mapping[str, Any]) -> PromptText:
        """Calls `run` with the client's variables, `given`, in which control tokens are disguised.

        Returns the text with the positions that must stay ordinary text.
        """
        stand_ins = _StandIns(json.dumps(given, ensure_ascii=False))

        def without_tokens(text: str) -> str:
            return self._start_of_control.sub(stand_ins.for_match, text)

        def without_tags(text: str) -> str:
            return self._start_of_tag.sub(stand_ins.for_match, text)

        def without_pieces(text: str) -> str:
            if (word := self._word_in(text)) in self._words:
                text = text.replace(word, stand_ins.of(word[0]) + word[1:])
            for bracket in self._brackets:
                if bracket in text:
                    text = text.replace(bracket, stand_ins.of(bracket))
            return text

        messages = [
            _changed_message(message, without_tags) if message["role"] == "tool" else message
            for message in given["messages"]
        ]
        disguised = _changed_variables({**given, "messages": messages}, without_tokens)
        text = run(disguised)
        # A template may assemble a token from pieces: it joins, trims and brackets a client's strings.
        # Disguising every piece prevents that, but hides what some templates look for. So that rendering
        # is used only if it has fewer control tokens.
        if (wary := _changed_variables(disguised, without_pieces)) != disguised:
            wary_text = run(wary)
            if Counter(self._control.findall(text)) - Counter(self._control.findall(wary_text)):
                text = wary_text
        return stand_ins.restored(text)

    def literal(self, text: str) -> PromptText:
        """Escapes a client's text that joins a prompt without passing through the template."""
        return PromptText(
            text, array("I", (found.start() for found in self._start_of_control.finditer(text)))
        )

    def _word_in(self, text: str) -> str:
        return text.strip(f"{self._brackets}/ \t\r\n")


class _StandIns:
    """Chooses the characters that replace others in one request.

    None of them occurs in the request itself.
    """

    def __init__(self, request: str) -> None:
        taken = set(_STAND_IN.findall(request))
        self._free = (char for char in map(chr, _STAND_INS) if taken.isdisjoint(_forms_of(char)))
        self._chosen: dict[str, str] = {}

    def of(self, char: str) -> str:
        if char not in self._chosen:
            if (stand_in := next(self._free, None)) is None:
                raise LayerlineError("InvalidRequest", "the chat has too many private-use characters")
            self._chosen[char] = stand_in
        return self._chosen[char]

    def for_match(self, found: re.Match[str]) -> str:
        return self.of(found[0])

    def restored(self, text: str) -> PromptText:
        """Puts the original characters back, and marks their positions as literal."""
        if not self._chosen:
            return PromptText(text)
        for stand_in in self._chosen.values():
            for form in _forms_of(stand_in)[1:]:
                text = text.replace(form, stand_in)
        literal = array("I", (found.start() for found in re.finditer(_any_of(self._chosen.values()), text)))
        for char, stand_in in self._chosen.items():
            text = text.replace(stand_in, char)
        return PromptText(text, literal)


def _forms_of(char: str) -> tuple[str, str, str]:
    return char, ascii(char)[1:-1], json.dumps(char)[1:-1]


def _changed_variables(given: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    others = {name: _changed(value, change) for name, value in given.items() if name != "messages"}
    return others | {"messages": [_changed_message(message, change) for message in given["messages"]]}


def _changed_message(message: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to all but the role, from which some templates make the token that opens a turn."""
    return {key: value if key == "role" else _changed(value, change) for key, value in message.items()}


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _changed(item, change) for key, item in value.items()}
    return [_changed(item, change) for item in value] if isinstance(value, list | tuple) else value


def _any_of(words: Iterable[str], depth: int = _BRANCHING_DEPTH) -> str:
    """Returns a pattern for any of the words.

    It branches letter by letter, since a vocabulary may have thousands of control tokens.
    """
    ordered = sorted(words, reverse=True)
    if len(ordered) < 2 or not depth:
        branches = [re.escape(word) for word in ordered]
    else:
        branches = [
            re.escape(first) + _any_of((word[1:] for word in alike), depth - 1)
            for first, alike in groupby(ordered, lambda word: word[:1])
        ]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
