"""Tells a model's dialect from the source of its chat template."""

import re
from collections.abc import Mapping

from layerline_coordinator.parsers.harmony import CHANNEL, END, MESSAGE, START, Harmony
from layerline_coordinator.parsers.output_format import Dialect
from layerline_coordinator.parsers.think_tags import END_THINK, THINK, Inline
from layerline_coordinator.parsers.tool_calls.base import Calls
from layerline_coordinator.parsers.tool_calls.hermes import Hermes
from layerline_coordinator.parsers.tool_calls.llama import Llama
from layerline_coordinator.parsers.tool_calls.mistral import MistralList, MistralNamed

# Of formats that put something other than JSON between the same markers.
_FOREIGN = ("<function=", "<arg_key>", "<parameter")
_HERMES = re.compile(r"""<tool_call>[^<]{0,60}\{[\\"' ]{1,4}(name|arguments)\b""")
_LLAMA = re.compile(r'"parameters\\?":')
_MISTRAL_LIST = re.compile(r"\[TOOL_CALLS\] ?\[")
_SWITCHES = {
    "enable_thinking": re.compile(r"\benable_thinking\b"),
    "thinking": re.compile(r"(?<![\w.])thinking is (not )?defined"),
}


def dialect_of(template: str, controls: Mapping[str, int]) -> Dialect:
    """`controls` are the ids of the control tokens. Other markers are text, whatever tokens spell them."""
    if all(frame in template for frame in (START, CHANNEL, MESSAGE, END)):
        return Harmony(controls)
    return Inline(
        controls,
        _calls_of(template),
        thinks=THINK in template or END_THINK in template,
        switches=[name for name, pattern in _SWITCHES.items() if pattern.search(template)],
    )


def _calls_of(template: str) -> Calls | None:
    if not re.search(r"\btools\b", template) or any(sign in template for sign in _FOREIGN):
        return None
    if _HERMES.search(template):
        return Hermes()
    if "[TOOL_CALLS]" in template and "[ARGS]" in template:
        return MistralNamed(writes_ids="[CALL_ID]" in template)
    if _MISTRAL_LIST.search(template):
        return MistralList()
    if "<|start_header_id|>" in template and "ipython" in template and _LLAMA.search(template):
        return Llama()
    return None
