"""Writes a chat's prompt: up to the assistant's next turn, or into a final message that it continues."""

import secrets
from dataclasses import dataclass
from typing import Any

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template.fitting import Conversation, fit_to_template
from layerline_coordinator.chat_template.messages import Message, reasoning_of, split_inline_reasoning
from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import ContinuedPart
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.structured_output.markup import trailing_space
from layerline_coordinator.tokenizer.token_table import PromptText


@dataclass(frozen=True)
class ChatPrompt(PromptText):
    """A chat as the model is to read it, and the part of a message in which it breaks off, if any."""

    continued: ContinuedPart = None


def write_prompt(template: ChatTemplate, output_format: OutputFormat, chat: Chat) -> ChatPrompt:
    """Renders the chat. Call it in a thread, since it waits for the template's process."""
    if chat.use and output_format.refusal:
        raise LayerlineError("InvalidRequest", output_format.refusal)
    prompt, continued = _written(template, output_format, chat)
    return ChatPrompt(prompt.text, prompt.literal, continued)


def _written(
    template: ChatTemplate, output_format: OutputFormat, chat: Chat
) -> tuple[PromptText, ContinuedPart]:
    """Returns the prompt, and the part of the final message that it continues, if any."""
    writer = _Writer(template, output_format, chat)
    messages = output_format.history([dict(message) for message in chat.messages])
    earlier, last = messages[:-1] or [{"role": "user", "content": ""}], messages[-1]
    if not (chat.continues and last["role"] == "assistant" and "tool_calls" not in last):
        return writer.next_turn(messages), None
    content, reasoning = last["content"], reasoning_of(last)
    inline = output_format.inline_reasoning
    if inline and not reasoning and content.lstrip().startswith(inline.start):
        thought, closer, after_thought = content.lstrip().removeprefix(inline.start).partition(inline.end)
        text = writer.into_thought(earlier) + template.escaper.literal(thought)
        if not closer:
            return text, "reasoning"
        return text + PromptText(closer) + template.escaper.literal(after_thought), "content"
    if content.strip():
        return writer.into_last_message(messages), "content"
    if reasoning and output_format.thinks:
        text = writer.into_thought(earlier) + PromptText(trailing_space(inline.opener) if inline else "")
        return text + template.escaper.literal(reasoning), "reasoning"
    return writer.next_turn(earlier), None


class _Writer:
    """Renders the messages of one chat, or some of them, with that chat's tools and variables."""

    def __init__(self, template: ChatTemplate, output_format: OutputFormat, chat: Chat) -> None:
        self._template, self._output_format, self._tools = template, output_format, chat.tools
        self._effort = chat.reasoning_effort or output_format.effort_meant_by(chat.variables)
        self._variables = {**output_format.variables(self._effort), **chat.variables}

    def next_turn(self, messages: list[Message]) -> PromptText:
        """Renders the messages up to the start of a new turn of the assistant."""
        prompt = self._render(self._fitted(messages, self._variables), self._variables)
        if not self._variables.get("add_generation_prompt", True):
            return prompt
        return prompt + PromptText(
            self._output_format.opening(prompt.text, self._effort, has_tools=bool(self._tools))
        )

    def into_thought(self, messages: list[Message]) -> PromptText:
        """Renders the messages up to the opening of the assistant's reasoning."""
        variables = self._variables | {"add_generation_prompt": True}
        prompt = self._render(self._fitted(messages, variables), variables)
        kept, opener = self._output_format.thought_opening(prompt.text)
        return prompt.before(kept) + PromptText(opener)

    def into_last_message(self, messages: list[Message]) -> PromptText:
        """Renders the last message whole and cuts off what closes it, as transformers does."""
        variables = self._variables | {"add_generation_prompt": False}
        (*earlier, last), tools = self._fitted(messages, variables)
        # The space after the mark shows whether the template trims the message's end.
        mark = secrets.token_hex(16)
        marked = last | {"content": f"{last['content']}{mark} "}
        prompt = self._render(Conversation([*earlier, marked], tools), variables)
        before, found, after = prompt.text.partition(mark)
        if not found:
            raise LayerlineError(
                "InvalidRequest",
                "the model's chat template cannot continue this message: set add_generation_prompt to true",
            )
        return prompt.before(len(before if after.startswith(" ") else before.rstrip()))

    def _fitted(self, messages: list[Message], variables: dict[str, Any]) -> Conversation:
        inline = self._output_format.inline_reasoning
        if inline and inline.end in self._template.escaper.controls:
            # The template would split off the reasoning, but is not shown a client's control tokens.
            messages = [split_inline_reasoning(message, inline.start, inline.end) for message in messages]
        return fit_to_template(
            Conversation(messages, self._tools),
            lambda tried: self._template.render(tried.messages, tools=tried.tools, variables=variables),
        )

    def _render(self, conversation: Conversation, variables: dict[str, Any]) -> PromptText:
        return self._template.prompt(conversation.messages, tools=conversation.tools, variables=variables)
