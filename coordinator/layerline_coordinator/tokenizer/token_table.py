"""Defines the data that the tokenizer's process and the coordinator exchange."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SLICE_CHARACTERS = 1 << 15


class TokenOffsets(NamedTuple):
    """Holds token ids, and the range of characters in the text that each stands for."""

    ids: Sequence[int]
    starts: Sequence[int]
    stops: Sequence[int]


@dataclass(frozen=True)
class PromptText:
    """Holds a prompt before it is tokenized. No added token may cover a character at a `literal` position."""

    text: str
    literal: Sequence[int] = ()  # The positions ascend.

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
    """Holds all of a tokenizer but its encoder, so it is small and quick to pass between processes."""

    spellings: Sequence[bytes]
    special_texts: Mapping[str, str]  # The keys are roles, such as bos_token.
    controls: Mapping[str, int]  # It maps the names of the tokens that decode to no text to their ids.
    stop_ids: Collection[int]
    suppressed_ids: Collection[int]  # These tokens are never sampled.
    adds_space_prefix: bool
    max_token_bytes: int  # No token covers more bytes of UTF-8 input.
    user_defined: Collection[str]  # These tokens are never split, but decode to text.
    warning: str  # It says what the model's owner should know about the tokenizer, or is empty.

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's text, which is empty for a control token and for an embedding with no token."""
        return self.spellings[token_id] if token_id < len(self.spellings) else b""

    @cached_property
    def control_names(self) -> dict[int, bytes]:
        return {token_id: name.encode() for name, token_id in self.controls.items()}

    def token_name(self, token_id: int) -> bytes:
        """Returns a token as a list of tokens shows it: by its text, or a control token by its name."""
        return self.control_names.get(token_id) or self.token_bytes(token_id)
