"""Chooses a model's chat template, and gives it what transformers would give it."""

import copy
import json
import logging
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template.control_token_escaping import ControlTokenEscaper
from layerline_coordinator.chat_template.renderer_pool import TemplateFailed, TemplateRaised, run_template
from layerline_coordinator.tokenizer.supplied_files import SuppliedFiles, supplied_templates, unusable
from layerline_coordinator.tokenizer.token_table import PromptText, TokenTable

_log = logging.getLogger(__name__)

MAX_SOURCE_CHARACTERS = 1 << 20
_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_REMEDY = "supply one, send a plain prompt to /v1/completions, or use --raw"
_TAG = re.compile(r"[\]<\[\uff5c].+[\]>\[\uff5c]")
_BARRED_TAG = re.compile("<?[|\uff5c].+[|\uff5c>]|<.+[|\uff5c]>")
_PLAIN_CHAT = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]


class TemplateRefused(LayerlineError):
    """The template raised an error over a conversation, and may take the same in another form."""


class ChatTemplate:
    """Renders conversations with the template that the user supplies, or else with the GGUF's.

    A supplied template that is broken raises. A model whose own is missing or broken still serves plain
    prompts.
    """

    def __init__(
        self, metadata: Mapping[str, Any], tokenizer: TokenTable, supplied: SuppliedFiles | None = None
    ) -> None:
        self._special_texts = {"bos_token": "", "eos_token": "", **tokenizer.special_texts}
        self._refusal = f"the model has no chat template: {_REMEDY}"
        self._sources = supplied_templates(supplied or {})
        for source in self._sources.values():
            if fault := _fault_in(source):
                raise unusable("chat_template", fault)
            if "messages" not in source:
                raise unusable("chat_template", "it is not a Jinja template that uses `messages`")
        if not self._sources:
            self._load_from_gguf(metadata)
        self._tokenizer = tokenizer
        self.escaper = self._build_escaper(tokenizer)

    def with_preamble(self, preamble: str, *, only_with_tools: bool) -> "ChatTemplate":
        """Returns a template that runs some Jinja first, which may change `messages` and `tools`."""
        extended = copy.copy(self)
        sources = self._sources | {"tool_use": self._sources.get("tool_use", self._sources["default"])}
        extended._sources = {
            name: source if only_with_tools and name == "default" else preamble + source
            for name, source in sources.items()
        }
        extended.escaper = extended._build_escaper(self._tokenizer)
        return extended

    def _build_escaper(self, tokenizer: TokenTable) -> ControlTokenEscaper:
        """Finds the tokens that a client's text must not become.

        Some vocabularies call the tokens that frame a turn user-defined. They count as control tokens here.
        """
        source, plain = self.source, ""
        tags = [token for token in tokenizer.user_defined if _TAG.fullmatch(token)]
        if tags and self.available:
            for messages in (_PLAIN_CHAT, _PLAIN_CHAT[1:]):
                with suppress(LayerlineError):
                    plain += self.render(messages)
        ends = end_texts(tokenizer)
        frames = [
            tag
            for tag in tags
            if _BARRED_TAG.fullmatch(tag) or tag in ends or (tag in plain and "think" not in tag.lower())
        ]
        return ControlTokenEscaper(
            [*tokenizer.controls, *frames], [tag for tag in tags if tag in source], source
        )

    def _load_from_gguf(self, metadata: Mapping[str, Any]) -> None:
        for name, key in _KEYS.items():
            source = metadata.get(key)
            if source and isinstance(source, str):
                self._sources[name] = source
        if self.available and (fault := _fault_in(self._sources["default"])):
            self._sources = {}
            self._refusal = f"the model's chat template is broken ({fault:.200}): {_REMEDY}"
            _log.warning("%s", self._refusal)

    @property
    def available(self) -> bool:
        """Whether the model has a template that compiles."""
        return "default" in self._sources

    @property
    def source(self) -> str:
        """The template's text, followed by that of the template for tools if there is a separate one."""
        return "\n".join(self._sources[name] for name in _KEYS if name in self._sources)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the text for the assistant's next turn. Call it in a thread: it waits for a process.

        All values are JSON's. `variables`, such as `enable_thinking`, are for the template to read. The text
        does not tell the template's control tokens from the client's, so tokenize only the result of
        `prompt`.
        """
        return self._run(_given(messages, tools, variables))

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> PromptText:
        """Renders as `render` does, and marks as literal the control tokens that the client spells."""
        return self.escaper.render(self._run, _given(messages, tools, variables))

    def _run(self, given: Mapping[str, Any]) -> str:
        if not self.available:
            raise LayerlineError("InvalidRequest", self._refusal)
        name = "tool_use" if given["tools"] is not None and "tool_use" in self._sources else "default"
        usual = {**self._special_texts, "documents": None, "add_generation_prompt": True}
        if all(variable in self._sources[name] for variable in ("+ functions", "+ datetime")):
            # FireFunction's template renders nothing without these, which transformers leaves to the caller.
            usual |= {"functions": json.dumps(given["tools"] or []), "datetime": time.strftime("%b %d %Y")}
        try:
            return run_template(self._sources[name], {**usual, **given})
        except TemplateFailed as error:
            raise (TemplateRefused if isinstance(error, TemplateRaised) else LayerlineError)(
                "InvalidRequest", f"the model's chat template cannot render these messages: {error}"
            ) from None


def end_texts(tokenizer: TokenTable) -> frozenset[str]:
    """Returns the tokens that end a completion, as a template spells them."""
    return frozenset(tokenizer.token_name(token).decode(errors="replace") for token in tokenizer.stop_ids) - {
        ""
    }


def _given(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any] | None,
) -> dict[str, Any]:
    return {**(variables or {}), "messages": [_as_templates_expect(m) for m in messages], "tools": tools}


def _fault_in(source: str) -> str | None:
    """Returns why a template does not compile, or None if it does."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        return f"it is longer than {MAX_SOURCE_CHARACTERS:,} characters"
    try:
        run_template(source, None)
    except TemplateFailed as error:
        return str(error)
    return None


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the message without nulls, and with any reasoning under all the names that templates read."""
    given = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in given:
            return {**dict.fromkeys(REASONING_KEYS, given[key]), **given, "reasoning_content": given[key]}
    return given
