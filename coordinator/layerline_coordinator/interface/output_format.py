"""What a request may demand of its output, and the parts into which an output is parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from layerline.errors import LayerlineError

PartKind = Literal["content", "reasoning", "call", "arguments"]
# This is the part of the assistant's message in which a prompt ends. It is None if a new turn starts.
ContinuedPart = Literal["content", "reasoning"] | None


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. If it is strict, a grammar holds the arguments to its schema."""

    name: str
    parameters: Mapping[str, Any] | None
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    """The tools that a completion may call, whether it must call one, and whether it may call several."""

    tools: Sequence[Tool]
    required: bool = False
    parallel: bool = True

    @property
    def enforced(self) -> bool:
        """Whether the request demands something of the calls that only a grammar can ensure."""
        return self.required or not self.parallel or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class OutputConstraint:
    """What the output must match: a JSON Schema, a regular expression, or a grammar in Lark or GBNF."""

    kind: Literal["json_schema", "regex", "grammar"]
    value: Any


class OutputPart(NamedTuple):
    """A piece of parsed output. A "call" is a tool's whole name, and "arguments" continue its JSON."""

    kind: PartKind
    text: str


def invalid(message: str) -> LayerlineError:
    return LayerlineError("InvalidRequest", message)
