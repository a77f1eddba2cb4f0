"""Validates a chat's messages and tools as clients send them, and converts them for chat templates."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)
from pydantic_core import to_json

from layerline_coordinator.api.json_text import parse_json
from layerline_coordinator.api.openai.reasoning_effort import ThinkingFields
from layerline_coordinator.api.request_fields import FAIL_FAST, MAX_CONSTRAINT_BYTES
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import Tool, ToolUse

_FEW = Field(max_length=512, fail_fast=True)
_MODES = ("none", "auto", "required")
# Other servers put these fields into a chat's prompt. The values say what does the same here.
_OTHER_PROMPTS = {
    "system": "use a message with the role system",
    "instructions": "use a message with the role system",
    "documents": "put them in a message, or in chat_template_kwargs",
    "functions": "use tools",
    "tool_prompt": "use a message with the role system",
    "chat_template": "supply the template when the server starts",
}


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _only_text(part: object) -> object:
    """Rewrites other APIs' spellings of a text part, and refuses any other kind of part."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_text" | "output_text", **rest}:
            return {"type": "text", **rest}
        case {"type": "thinking" | "reasoning" | "reasoning_text" | "redacted_thinking"}:
            raise ValueError("give a thought as the message's reasoning_content")
        case {"type": "tool_use" | "tool_result"}:
            raise ValueError("give a call in tool_calls, and its result as a message with the role tool")
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"the model takes only text, and no {kind:.40}; a text part has the type text")
    return part


class TextPart(BaseModel):
    """One part of a message's content. Text is the only kind that a model here takes."""

    type: Literal["text"]
    text: str


Parts = Annotated[list[Annotated[TextPart, BeforeValidator(_only_text)]], _FEW]


def _decoded(arguments: object) -> object:
    """Parses a call's arguments, because templates encode them again."""
    try:
        return parse_json(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError:  # A model may have written invalid JSON, which is then passed on as text.
        return arguments


class CalledFunction(BaseModel):
    """The name and arguments of a tool call in an earlier message."""

    name: str
    arguments: Annotated[Any, AfterValidator(_decoded)] = {}


class ToolCall(BaseModel):
    """A tool call that the assistant made in an earlier message."""

    id: str | int = ""
    function: CalledFunction


class Message(BaseModel):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(_as_parts, str | list[TextPart])] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[list[ToolCall], _FEW] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_old_calls(cls, message: Any) -> Any:
        if isinstance(message, dict) and message.get("function_call"):
            raise ValueError("function_call is not supported: use tool_calls")
        return message

    def for_template(self) -> dict[str, Any]:
        """Returns the message as chat templates expect it, with its content as one string."""
        message: dict[str, Any] = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content or ()) or self.refusal or "",
        }
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": str(call.id), "type": "function", "function": dict(call.function)}
                for call in self.tool_calls
            ]
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
        }
        return message | {key: value for key, value in others.items() if value is not None}


Messages = Annotated[list[Message], FAIL_FAST, Field(min_length=1, max_length=16_384)]


class Function(BaseModel):
    """The definition of a tool. With `strict`, a grammar holds its arguments to the schema."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = None


class FunctionTool(BaseModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = self.function
        described = {"name": function.name, "description": function.description or ""}
        parameters = function.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": described | {"parameters": parameters}}


class FunctionName(BaseModel):
    """A reference to one of the request's tools."""

    name: str


class NamedTool(BaseModel):
    """A `tool_choice` that forces one tool, or an entry of `allowed_tools`."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(BaseModel):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], _FEW]


class ToolSubset(BaseModel):
    """A `tool_choice` that narrows the request's tools to some of them."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _form_of(choice: object) -> str:
    if not isinstance(choice, dict):
        return "WORD"
    return "SUBSET" if choice.get("type") == "allowed_tools" else "NAMED"


ToolChoice = Annotated[
    Annotated[str, Tag("WORD")] | Annotated[NamedTool, Tag("NAMED")] | Annotated[ToolSubset, Tag("SUBSET")],
    Discriminator(_form_of),
]


class ChatFields(ThinkingFields):
    """The fields that decide a chat's prompt. Generating, tokenizing and exporting all take them."""

    messages: Messages
    tools: Annotated[list[FunctionTool], _FEW] | None = None
    tool_choice: ToolChoice | None = Field(
        None, description="none, auto, required, a function's name, or an object that names some."
    )
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = Field(
        None, description="By default an assistant's final message is continued, unless it calls a tool."
    )
    add_generation_prompt: bool | None = Field(None, description="True answers in a new turn in any case.")

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        for name, instead in _OTHER_PROMPTS.items():
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported: {instead}")
        if self.continue_final_message:
            if self._variables().get("add_generation_prompt"):
                raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
            if not self.messages or self.messages[-1].role != "assistant" or self.messages[-1].tool_calls:
                raise ValueError("continue_final_message needs a final assistant message without tool_calls")
        return self

    def _variables(self) -> dict[str, Any]:
        own = self.model_dump(include={"add_generation_prompt"}, exclude_none=True)
        return (self.chat_template_kwargs or {}) | own

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise ValueError("tools: two have the same name")
        if len(to_json([tool.function.parameters for tool in self.tools or ()])) > MAX_CONSTRAINT_BYTES:
            raise ValueError(f"tools: their parameters pass the limit of {MAX_CONSTRAINT_BYTES >> 10} KiB")
        chosen, required, _ = self._tool_choice()
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(f"tool_choice: {unknown[0]!r:.80} is not among the tools")
        if required and not chosen:
            raise ValueError("tool_choice: a call is required, but there is no tool to call")
        _ = self.chat  # It is built during validation, which for a large body runs off the event loop.
        return self

    @cached_property
    def chat(self) -> Chat:
        (names, required, parallel), tools = self._tool_choice(), self.tools or []
        functions = [tool.function for tool in tools if tool.function.name in names]
        use = ToolUse([Tool(f.name, f.parameters, bool(f.strict)) for f in functions], required, parallel)
        # A model that is to choose for itself is shown only what it may choose.
        shown = [tool for tool in tools if required or tool.function.name in names]
        variables, continues = self._variables(), self.continue_final_message
        if continues is None:
            continues = "add_generation_prompt" not in variables
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.for_template() for tool in shown] or None,
            use if functions else None,
            self.effort(),
            variables,
            continues,
        )

    def _tool_choice(self) -> tuple[list[str], bool, bool]:
        """Returns the tools that may be called, whether one must be, and whether several may be."""
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, ToolSubset):
            subset = choice.allowed_tools
            return [tool.function.name for tool in subset.tools], subset.mode == "required", parallel
        if isinstance(choice, NamedTool):
            return [choice.function.name], True, False
        if choice not in _MODES:
            return [choice], True, False
        names = [] if choice == "none" else [tool.function.name for tool in self.tools or ()]
        return names, choice == "required", parallel
