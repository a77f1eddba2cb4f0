"""The ways in which clients of different servers turn a model's thinking on, off, up and down."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from layerline_coordinator.api.request_fields import Body

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ON = "on"
_SWITCHES = ("enable_thinking", "thinking", "think", "reasoning")
_BUDGETS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
)
# These fields are refused, except with the values listed, which ask for what happens anyway.
_UNHONOURED: dict[str, tuple[object, ...]] = {
    "include_reasoning": (True,),
    "separate_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "thinking_config": ({},),
}
_OURS = "use reasoning_effort, where 'none' turns thinking off, and max_tokens, which counts thinking too"


class ThinkingFields(Body):
    """Takes `reasoning_effort`, and other servers' spellings of it."""

    reasoning_effort: Effort | None = Field(
        None, description="enable_thinking, thinking, think and reasoning are read as this."
    )

    @model_validator(mode="after")
    def _check_thinking(self) -> Self:
        self.effort()
        return self

    def effort(self) -> str | None:
        """Returns the effort that the fields agree on, or None. Raises `ValueError` if they disagree."""
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        for name, harmless in _UNHONOURED.items():
            if name in given and given[name] not in harmless:
                raise _unsupported(name)
        asked: set[str | None] = {self.reasoning_effort}
        asked.update(*(_switch(name, given[name]) for name in _SWITCHES if name in given))
        asked.update(*(_budget(name, given[name]) for name in _BUDGETS if name in given))
        if "disable_reasoning" in given:
            asked |= _switch("disable_reasoning", not given["disable_reasoning"])
        levels = {"xhigh" if level == "max" else level for level in asked} - {None, _ON}
        if len(levels) > 1 or (_ON in asked and "none" in levels):
            raise ValueError("the fields about thinking contradict each other: give only reasoning_effort")
        return levels.pop() if levels else "medium" if _ON in asked else None


def _switch(name: str, value: Any) -> set[str]:
    """Returns the efforts that a field's value asks for, be it a flag, a word or an object."""
    if isinstance(value, dict):
        return set[str]().union(*(_member(f"{name}.{key}", key, item) for key, item in value.items()))
    if value in (True, _ON, "enabled", "adaptive", "auto"):
        return {_ON}
    if value in (False, "off", "disabled"):
        return {"none"}
    if value in get_args(Effort):
        return {value}
    raise _unsupported(name)


def _member(name: str, key: str, value: Any) -> set[str]:
    if value is None or key == "summary" or (key, value) == ("exclude", False):
        return set()  # The whole of the reasoning is always returned.
    if key in ("type", "enabled", "effort"):
        return _switch(name, value)
    if key in ("budget_tokens", "max_tokens"):
        return _budget(name, value)
    raise _unsupported(name)


def _budget(name: str, tokens: Any) -> set[str]:
    """Accepts only the budgets 0, which turns thinking off, and -1, which sets no limit."""
    if tokens not in (0, -1):
        raise _unsupported(name)
    return {"none"} if tokens == 0 else set()


def _unsupported(name: str) -> ValueError:
    return ValueError(f"this value of {name:.80} is not supported: {_OURS}")
