"""Renders small chats whose texts are all made-up words, and returns patterns with holes in their places."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from layerline_coordinator.chat_template.messages import Message
from layerline_coordinator.chat_template.template import ChatTemplate, TemplateRefused
from layerline_coordinator.structured_output.markup import CONTENT, HOLE, ID, KEY, NAME, REASONING, VALUE

MAX_SECONDS = 20
_MAX_TURN_CHARACTERS = 8192

TOOL, FIRST_KEY, SECOND_KEY, STRING, NUMBER = "zqtool", "zqkeya", "zqkeyb", "zqstring", 739154826
ANSWER, THOUGHT = "zqanswer", "zqthought"
_QUESTION = "zqquestion"
_WORDS = {
    NAME: TOOL,
    ID: "(?:call_)?zqid0000[0-9]",
    KEY: f"{FIRST_KEY}|{SECOND_KEY}",
    VALUE: f"{STRING}|{NUMBER}",
    CONTENT: ANSWER,
    REASONING: THOUGHT,
}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Text."} for key in (FIRST_KEY, SECOND_KEY)},
    "required": [],
}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "Acts.", "parameters": _PARAMETERS}}]


class Underivable(Exception):
    """The template writes something that no layout describes. The message is worded to follow a colon."""


class Prober:
    """Renders chats that begin with one question. A method returns None if the template refuses the chat.

    It raises `LayerlineError` if the template passes a limit of the sandbox, and `Underivable` once all its
    renderings together have taken too long.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._deadline = time.monotonic() + MAX_SECONDS
        self._tools: Sequence[Mapping[str, Any]] | None = _TOOLS
        self.variables: Mapping[str, Any] = {}
        if self.prompt() is None:
            self._tools = None

    def extend(self, template: ChatTemplate) -> None:
        """Goes on with a template that has a preamble for tools."""
        self._template, self._tools = template, _TOOLS

    def prompt(self, before: Sequence[Message] = (), **variables: Any) -> str | None:
        """Returns the whole prompt for the question's answer."""
        return self._render([*before, {"role": "user", "content": _QUESTION}], variables)

    def opening(self, **variables: Any) -> str:
        """Returns what the prompt has after the question."""
        return self._after_question(self.prompt(**variables)) or ""

    def turn(self, *messages: Message) -> str | None:
        """Returns what the template writes after the question, for these further messages."""
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        return self._after_question(self._render(chat, {"add_generation_prompt": False}))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str | None:
        if time.monotonic() > self._deadline:
            raise Underivable(f"trying it out takes longer than {MAX_SECONDS} s")
        try:
            text = self._template.render(
                messages, tools=self._tools, variables={**self.variables, **variables}
            )
        except TemplateRefused:
            return None
        text = HOLE.sub("", text)
        for hole, words in _WORDS.items():
            text = re.sub(words, hole, text)
        return text

    def _after_question(self, text: str | None) -> str | None:
        turn = text and text.rpartition(_QUESTION)[2]
        if turn and len(turn) > _MAX_TURN_CHARACTERS:
            raise Underivable(f"it writes more than {_MAX_TURN_CHARACTERS:,} characters for a short turn")
        return turn


def call(arguments: object, call_id: str = "zqid00000") -> Message:
    return {"id": call_id, "type": "function", "function": {"name": TOOL, "arguments": arguments}}


def assistant(content: object = "", *calls: Message, **more: Any) -> Message:
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **more}
