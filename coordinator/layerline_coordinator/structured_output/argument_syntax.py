"""Describes how a model writes a call's arguments one by one: in tags, as in Python, or as Gemma does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from layerline_coordinator.structured_output.markup import KEY, MAX_KEY_CHARACTERS

KINDS = ("string", "number", "boolean", "null", "array", "object")
# Templates that print a value with Jinja's `string` have taught their models Python's spellings.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
ESCAPED_QUOTES = ('"', "'")  # Between any other quotes, a backslash is only itself.
PUNCTUATION = "{}[](),:'"


@dataclass(frozen=True)
class ArgumentSyntax:
    """An argument is a lead, which has its key, then the value, and then an end.

    A value is a literal, as in JSON or Python, unless `raw_strings` or `item` says otherwise.
    """

    leads: Mapping[str, str]  # These are by the value's kind, which some formats state.
    end: str
    separator: str
    raw_strings: bool  # An argument that is a string has no quotes, so only the schema tells it from 42.
    quotes: Sequence[str] = ('"',)  # These may enclose a string in a literal.
    bare_keys: bool = False  # The keys of an object in a literal have no quotes.
    item: str = ""  # If it is set, objects and arrays are written like arguments, and each item has this key.
    guard: Sequence[str] = ()  # These two texts may enclose a raw string, as CDATA does in XML.

    @cached_property
    def not_in_keys(self) -> str:
        """The characters that end a key. Nor may a key begin with a slash, as a closing tag does."""
        after_key = self.leads["string"].partition(KEY)[2].lstrip()[:1]
        if self.raw_strings and not self.bare_keys:
            return f'<>"\n{after_key}'
        # A key that began with a quote would be read as a quoted one.
        return f'<>"\n{after_key}{PUNCTUATION}{"".join(quote[0] for quote in self.quotes)}'

    @cached_property
    def before_key(self) -> str:
        return self.leads["string"].partition(KEY)[0]

    def can_write(self, key: str) -> bool:
        """Returns whether the key would be read back as it is, if it stood without quotes."""
        fits = 0 < len(key) <= MAX_KEY_CHARACTERS and key == key.strip() and not key.startswith("/")
        return fits and not re.search(f"[{re.escape(self.not_in_keys)}]", key)
