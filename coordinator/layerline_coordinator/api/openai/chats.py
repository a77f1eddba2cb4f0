"""Messages and tools, as clients send them and as templates take them."""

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
from pydantic_core import from_json, to_json

from layerline_coordinator.api.fields import FAIL_FAST, MAX_SHAPE_BYTES, Body
from layerline_coordinator.chat import Chat
from layerline_coordinator.dialects import Tool, ToolUse

_FEW = Field(max_length=512, fail_fast=True)
_MODES = ("none", "auto", "required")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _only_text(part: object) -> object:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"the model takes only text, and no {kind:.40}")
    return part


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


Parts = Annotated[list[Annotated[TextPart, BeforeValidator(_only_text)]], _FEW]


def _decoded(arguments: object) -> object:
    """Templates encode them again."""
    try:
        return from_json(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError:  # as a model may have written them
        return arguments


class CalledFunction(BaseModel):
    name: str
    arguments: Annotated[Any, AfterValidator(_decoded)] = {}


class ToolCall(BaseModel):
    id: str | int = ""
    function: CalledFunction


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(_as_parts, str | list[TextPart])] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[ToolCall], _FEW] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message: dict[str, Any] = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content or ()),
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
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = self.function
        described = {"name": function.name, "description": function.description or ""}
        parameters = function.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": described | {"parameters": parameters}}


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], _FEW]


class ToolSubset(BaseModel):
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


class ChatFields(Body):
    messages: Messages
    tools: Annotated[list[FunctionTool], _FEW] | None = None
    tool_choice: ToolChoice | None = Field(
        None, description="none, auto, required, a function's name, or an object that names some."
    )
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise ValueError("tools: two have the same name")
        if len(to_json([tool.function.parameters for tool in self.tools or ()])) > MAX_SHAPE_BYTES:
            raise ValueError(f"tools: their parameters pass the limit of {MAX_SHAPE_BYTES >> 10} KiB")
        chosen, required, _ = self._choice()
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(f"tool_choice: {unknown[0]!r:.80} is not among the tools")
        if required and not chosen:
            raise ValueError("tool_choice: a call is required, but there is no tool to call")
        _ = self.chat  # here, since a large body is checked off the event loop
        return self

    @cached_property
    def chat(self) -> Chat:
        (names, required, parallel), tools = self._choice(), self.tools or []
        functions = [tool.function for tool in tools if tool.function.name in names]
        use = ToolUse([Tool(f.name, f.parameters, bool(f.strict)) for f in functions], required, parallel)
        # A model that is to choose for itself is shown only what it may choose.
        shown = [tool for tool in tools if required or tool.function.name in names]
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.for_template() for tool in shown] or None,
            use if functions else None,
            "xhigh" if self.reasoning_effort == "max" else self.reasoning_effort,
            self.chat_template_kwargs or {},
        )

    def _choice(self) -> tuple[list[str], bool, bool]:
        """The tools that may be called, whether one must be, and whether several may be."""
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
