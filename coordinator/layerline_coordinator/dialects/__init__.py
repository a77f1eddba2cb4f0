"""How each family of models writes tool calls and reasoning: to read them, and to enforce them."""

from layerline_coordinator.dialects.detection import dialect_of
from layerline_coordinator.dialects.dialect import Dialect
from layerline_coordinator.dialects.grammar import grammar_of
from layerline_coordinator.dialects.reader import Reader
from layerline_coordinator.interface.output_format import (
    ContinuedPart,
    OutputConstraint,
    OutputPart,
    Tool,
    ToolUse,
)

__all__ = [
    "ContinuedPart",
    "Dialect",
    "OutputConstraint",
    "OutputPart",
    "Reader",
    "Tool",
    "ToolUse",
    "dialect_of",
    "grammar_of",
]
