"""How each family of models writes tool calls and reasoning: to read them, and to enforce them."""

from layerline_coordinator.dialects.detection import dialect_of
from layerline_coordinator.dialects.dialect import Dialect
from layerline_coordinator.dialects.grammar import grammar_of
from layerline_coordinator.dialects.reader import Reader
from layerline_coordinator.interface.output_format import Continued, Part, Shape, Tool, ToolUse

__all__ = ["Continued", "Dialect", "Part", "Reader", "Shape", "Tool", "ToolUse", "dialect_of", "grammar_of"]
