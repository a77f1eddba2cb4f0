"""Detects a model's output format from the source of its chat template."""

import re
from collections.abc import Mapping

from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.harmony import CHANNEL, END, MESSAGE, START, HarmonyFormat
from layerline_coordinator.parsers.think_tags import END_THINK, THINK, ThinkTagFormat
from layerline_coordinator.parsers.tool_calls.base import ToolCallFormat
from layerline_coordinator.parsers.tool_calls.hermes import HermesToolCalls
from layerline_coordinator.parsers.tool_calls.llama import LlamaToolCalls
from layerline_coordinator.parsers.tool_calls.mistral import MistralListToolCalls, MistralNamedToolCalls

# These are signs of formats that put something other than JSON between the same markers.
_FOREIGN = ("<function=", "<arg_key>", "<parameter")
_HERMES = re.compile(r"""<tool_call>[^<]{0,60}\{[\\"' ]{1,4}(name|arguments)\b""")
_LLAMA = re.compile(r'"parameters\\?":')
_MISTRAL_LIST = re.compile(r"\[TOOL_CALLS\] ?\[")
_SWITCHES = {
    "enable_thinking": re.compile(r"\benable_thinking\b"),
    "thinking": re.compile(r"(?<![\w.])thinking is (not )?defined"),
}


def detect_output_format(template: str, controls: Mapping[str, int]) -> OutputFormat:
    """Returns the format that a template teaches its model.

    `controls` are the ids of the control tokens. Other markers are text, whatever tokens spell them.
    """
    if all(frame in template for frame in (START, CHANNEL, MESSAGE, END)):
        return HarmonyFormat(controls)
    return ThinkTagFormat(
        controls,
        _detect_tool_call_format(template),
        thinks=THINK in template or END_THINK in template,
        switches=[name for name, pattern in _SWITCHES.items() if pattern.search(template)],
    )


def _detect_tool_call_format(template: str) -> ToolCallFormat | None:
    if not re.search(r"\btools\b", template) or any(sign in template for sign in _FOREIGN):
        return None
    if _HERMES.search(template):
        return HermesToolCalls()
    if "[TOOL_CALLS]" in template and "[ARGS]" in template:
        return MistralNamedToolCalls(writes_ids="[CALL_ID]" in template)
    if _MISTRAL_LIST.search(template):
        return MistralListToolCalls()
    if "<|start_header_id|>" in template and "ipython" in template and _LLAMA.search(template):
        return LlamaToolCalls()
    return None
