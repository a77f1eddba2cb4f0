"""A conversation to complete, whichever API or command it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerline_coordinator.interface.output_format import ToolUse


@dataclass(frozen=True)
class Chat:
    """The messages, tools and template variables from which a chat template writes a prompt."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None  # These are the tools that the template shows.
    use: ToolUse | None = None
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = True  # A final message of the assistant is continued, and gets no new turn.
