"""Finds a model's output format, and extends a chat template that cannot show tools or calls."""

import logging
from collections.abc import Collection
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template import preambles
from layerline_coordinator.chat_template.template import ChatTemplate, end_texts
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.derivation.calls import CallWriter, find_call_writer
from layerline_coordinator.parsers.derivation.examples import check_readable, example, filled
from layerline_coordinator.parsers.derivation.prober import ANSWER, FIRST_KEY, STRING, Prober, Underivable
from layerline_coordinator.parsers.derivation.reasoning import (
    derive_efforts,
    derive_reasoning,
    named_markers,
    with_empty,
)
from layerline_coordinator.parsers.derivation.turn import TurnDeriver
from layerline_coordinator.parsers.derived_format import DerivedFormat
from layerline_coordinator.parsers.harmony import CHANNEL, END, MESSAGE, START, HarmonyFormat
from layerline_coordinator.parsers.layout import TurnLayout
from layerline_coordinator.structured_output.markup import CONTENT, NAME
from layerline_coordinator.tokenizer.token_table import TokenTable

_log = logging.getLogger(__name__)


def detect_output_format(template: ChatTemplate, tokenizer: TokenTable) -> tuple[ChatTemplate, OutputFormat]:
    """Returns the template to use, and the format that it teaches its model. Call it in a thread.

    If the template's calls cannot be read, the format refuses tools and says why, and all else works.
    """
    ends = end_texts(tokenizer)
    if not template.available:
        return template, DerivedFormat(TurnLayout(), {}, ends)
    # Harmony's models write more kinds of header than their templates do.
    if all(frame in template.source for frame in (START, CHANNEL, MESSAGE, END)):
        return template, HarmonyFormat(tokenizer.controls)
    detector, refusal = _Detector(template, {*tokenizer.controls, *tokenizer.user_defined}, ends), ""
    try:
        detector.run()
    except (Underivable, LayerlineError) as error:
        refusal = f"the model's chat template writes tool calls in a form that cannot be read: {error}"
        refusal += f"{detector.sample}. Supply another template to use tools"
        _log.warning("%s", refusal)
    return detector.template, DerivedFormat(detector.layout, tokenizer.controls, ends, refusal)


class _Detector:
    """Learns a layout step by step. Its fields have what is known so far, even after a step has failed."""

    def __init__(self, template: ChatTemplate, tokens: Collection[str], ends: Collection[str]) -> None:
        self.template, self._tokens, self._ends = template, tokens, ends
        self.layout = TurnLayout(named_markers(template.source))
        self.sample = ""

    def run(self) -> None:
        prober = Prober(self.template)
        self._learn_calls(prober, self._learn_reasoning(prober))

    def _learn_reasoning(self, prober: Prober) -> TurnDeriver:
        """Learns all but the calls, and leaves the prober with reasoning switched on."""
        efforts = derive_efforts(prober, self.template.source)
        prober.variables = efforts["high"]
        markers, as_parts = derive_reasoning(prober)
        if as_parts:
            self.template = self.template.with_preamble(preambles.REASONING_AS_PARTS, only_with_tools=False)
        if not markers or any(end in markers.opener + markers.closer for end in self._ends):
            markers = self.layout.reasoning
        deriver = TurnDeriver(prober, markers and with_empty(markers, prober, efforts["none"]), self._ends)
        self.layout = replace(deriver.without_calls(), efforts=efforts)
        return deriver

    def _learn_calls(self, prober: Prober, deriver: TurnDeriver) -> None:
        """Learns the form of calls, and gives the template a preamble for whatever it does not show."""
        prompt, original, preamble = prober.prompt() or "", self.template, ""
        shows_tools, explains_calls = NAME in prompt, True
        if not (writer := find_call_writer(prober)):
            tokens = preambles.UNWRITTEN_CALLS if shows_tools else ()
            known = [token for token in tokens if token in self._tokens or token in prompt]
            calls = preambles.UNWRITTEN_CALLS[known[0]] if known else preambles.GENERIC_CALLS
            preamble = preambles.calls_in_content(calls)
            preamble += "" if shows_tools else preambles.RESULTS_AS_USER
            explains_calls = bool(known) or preambles.GENERIC_OPENER in prompt
            hidden = "" if shows_tools else preambles.HIDING_TOOLS
            prober.extend(original.with_preamble(preamble + hidden, only_with_tools=True))
            if not (writer := find_call_writer(prober)):
                raise Underivable("it shows no message of the assistant")
        layout = self._with_calls(deriver, writer)

        assert layout.calls
        if not (shows_tools and explains_calls):
            has_system = CONTENT in (prober.prompt([{"role": "system", "content": ANSWER}]) or "")
            preamble += preambles.instructions(
                example(layout.calls), lists_tools=not shows_tools, has_system=has_system
            )
            preamble += "" if shows_tools else preambles.HIDING_TOOLS
        if preamble:
            self.template = original.with_preamble(preamble, only_with_tools=True)
        self.layout = replace(layout, efforts=self.layout.efforts)

    def _with_calls(self, deriver: TurnDeriver, writer: CallWriter) -> TurnLayout:
        try:
            check_readable(layout := deriver.with_calls(writer))
        except Underivable:
            self.sample = f", in {filled(writer.turn({FIRST_KEY: STRING}))[-200:]!r}"
            raise
        return layout
