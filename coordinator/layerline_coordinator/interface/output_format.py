"""What a request asks of an answer, and the parts in which the answer comes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from layerline.errors import LayerlineError

PartKind = Literal["content", "reasoning", "call", "arguments"]
# The part of the assistant's message in which a prompt breaks off. None if the answer starts a turn.
ContinuedPart = Literal["content", "reasoning"] | None


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool]
    required: bool = False
    parallel: bool = True

    @property
    def enforced(self) -> bool:
        return self.required or not self.parallel or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class OutputConstraint:
    """`value` is a schema, a regular expression, or a grammar in Lark or GBNF."""

    kind: Literal["json_schema", "regex", "grammar"]
    value: Any


class OutputPart(NamedTuple):
    """A "call" has a whole name. "arguments" are the next piece of the latest call's JSON."""

    kind: PartKind
    text: str


def invalid(message: str) -> LayerlineError:
    return LayerlineError("InvalidRequest", message)
