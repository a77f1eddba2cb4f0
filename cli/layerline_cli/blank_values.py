"""Refuses blank values, which are what a shell or a manifest makes of a variable that is not set."""

import os
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand

from layerline.errors import LayerlineError

# A blank after these flags has a meaning: an empty text, or a list that allows nothing.
_MAY_BE_BLANK = ("--prompt", "--system", "--source-hosts", "--images", "--pod-template-fields")


class NoBlanksCommand(TyperCommand):
    """A command that takes no blank for a path, an address or a name, from a flag or from a variable.

    Typer reads an empty path as the current folder and an empty variable as unset, so a blank would silently
    choose other keys, or turn a protection off.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        if not given.get("help"):
            types = get_type_hints(self.callback)
            for parameter in self.params:
                if parameter.name and _is_textual(types[parameter.name]):
                    _refuse_blank(parameter.opts[0], parameter.envvar, given.get(parameter.name))
        return super().parse_args(ctx, args)


def _refuse_blank(flag: str, variable: object, given: str | list[str] | None) -> None:
    if given is None:
        if isinstance(variable, str) and variable in os.environ and not os.environ[variable].strip():
            raise LayerlineError("InvalidSpec", f"{variable} is empty; give it a value, or unset it")
    elif flag not in _MAY_BE_BLANK and not all(map(str.strip, [given] if isinstance(given, str) else given)):
        name = flag if flag.startswith("-") else flag.upper()
        raise LayerlineError("InvalidSpec", f"{name} is empty; give it a value")


def _is_textual(annotation: object) -> bool:
    """Returns whether a flag of this type takes a string or a path, alone or in a list."""
    return annotation in (str, Path) or any(map(_is_textual, get_args(annotation)))
