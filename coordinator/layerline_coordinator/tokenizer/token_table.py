"""All of a tokenizer but its encoding: small, and quick to pass between processes."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SLICE_CHARACTERS = 1 << 15


class TokenOffsets(NamedTuple):
    """Tokens, and the characters of the text that each stands for."""

    ids: Sequence[int]
    starts: Sequence[int]
    stops: Sequence[int]


@dataclass(frozen=True)
class PromptText:
    """A prompt before it is tokenized. No added token may take in a character at a `literal` position."""

    text: str
    literal: Sequence[int] = ()  # ascending

    def __add__(self, other: "PromptText") -> "PromptText":
        literal = array("I", self.literal)
        literal.extend(len(self.text) + position for position in other.literal)
        return PromptText(self.text + other.text, literal)

    def before(self, end: int) -> "PromptText":
        return PromptText(self.text[:end], self.literal[: bisect_left(self.literal, end)])

    def after(self, start: int) -> "PromptText":
        kept = self.literal[bisect_left(self.literal, start) :]
        return PromptText(self.text[start:], array("I", (position - start for position in kept)))


@dataclass(eq=False, repr=False)
class TokenTable:
    spellings: Sequence[bytes]
    special_texts: Mapping[str, str]  # by role
    controls: Mapping[str, int]  # the tokens that spell as nothing, by their names
    stop_ids: Collection[int]
    adds_space_prefix: bool
    max_token_bytes: int  # the most UTF-8 input that one token takes up
    user_defined: Collection[str]  # the tokens that are never split, but spell as text
    warning: str  # what the model's owner should know about the tokenizer, or ""

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for a control token, and for an embedding that has no token."""
        return self.spellings[token_id] if token_id < len(self.spellings) else b""

    @cached_property
    def control_names(self) -> dict[int, bytes]:
        return {token_id: name.encode() for name, token_id in self.controls.items()}

    def token_name(self, token_id: int) -> bytes:
        """As a list of tokens shows it."""
        return self.control_names.get(token_id) or self.token_bytes(token_id)
