"""tokenizer_config.json, as the converter finds it in a repository and as a user supplies it."""

from typing import Annotated

from pydantic import BeforeValidator, NonNegativeInt

from layerline.record import Record

# Only these named templates are ever chosen, the second when a request has tools.
TEMPLATE_NAMES = ("default", "tool_use")


class TokenSettings(Record):
    """An added token: its text, whether it is special, and whether it takes in the spaces beside it."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _NamedTemplate(Record):
    """One entry of a list of chat templates."""

    name: str
    template: str


def _text_of(token: object) -> object:
    return token.get("content", token) if isinstance(token, dict) else token


_Token = Annotated[str | None, BeforeValidator(_text_of)]


class TokenizerConfig(Record):
    """The special tokens and chat templates of a tokenizer_config.json."""

    tokenizer_class: str | None = None
    bos_token: _Token = None
    eos_token: _Token = None
    unk_token: _Token = None
    pad_token: _Token = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[NonNegativeInt, TokenSettings] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None

    def templates(self) -> dict[str, str]:
        """Returns the usable chat templates by name, whichever of its three forms the file has."""
        given = self.chat_template or {}
        if isinstance(given, str):
            given = {"default": given}
        elif isinstance(given, list):
            given = {named.name: named.template for named in given}
        return {name: given[name] for name in TEMPLATE_NAMES if name in given}
