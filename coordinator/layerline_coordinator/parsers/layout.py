"""Describes, as plain data, how a model lays out a turn. The texts are patterns, which may have holes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerline_coordinator.structured_output.argument_syntax import ArgumentSyntax


class ReasoningMarkers(NamedTuple):
    """Holds the texts before and after reasoning, with the white space that the template gives them."""

    opener: str
    closer: str
    empty: str = ""  # This is how the template writes that there is none, if it does.

    @property
    def start(self) -> str:
        return self.opener.strip()

    @property
    def end(self) -> str:
        return self.closer.strip()


class ObjectKeys(NamedTuple):
    """Holds the keys of a call that is one JSON object."""

    name: str
    arguments: str
    others: Sequence[str] = ()


class CallHistory(NamedTuple):
    """Says in what form a template needs earlier calls."""

    short_ids: bool = False  # An id has nine letters and digits.
    id_pattern: str = ""  # An id is made of the call's name and its number.
    restarts_numbers: bool = False  # That number counts within a message, and not within the chat.
    arguments_as_text: bool = False
    named_results: bool = False  # Without its tool's name, a result makes the template search for that.


@dataclass(frozen=True)
class CallLayout:
    """Calls are written as `opener head ARGUMENTS tail (link head ARGUMENTS tail)* closer`."""

    opener: str
    head: str
    tail: str
    link: str | None  # It is None if the template writes at most one call in a turn.
    closer: str
    syntax: ArgumentSyntax | None = None  # Without it, the arguments are a JSON object.
    keys: ObjectKeys | None = None  # With them, the head opens a JSON object, and the tail closes it.
    history: CallHistory = field(default_factory=CallHistory)


@dataclass(frozen=True)
class TurnLayout:
    """A turn is any reasoning, then content, calls or both, and then the ending."""

    reasoning: ReasoningMarkers | None = None
    content_opener: str = ""
    content_closer: str = ""
    always_has_content: bool = False  # The content's opener and closer come before calls in any case.
    calls: CallLayout | None = None
    ending: str = ""  # The model writes it before its end token.
    header: str = ""  # It begins the assistant's turn in a prompt.
    efforts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Each has its variables.
