"""Keeps text from a cluster or a model from steering the terminal."""

import re

# These are the control characters but tab and line feed, and those that reverse the text after them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_escaped(line: str) -> None:
    print(escape_controls(line), flush=True)
