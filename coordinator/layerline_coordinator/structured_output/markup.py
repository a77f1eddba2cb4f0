"""Defines patterns, which say how a model frames its output, and cuts them into pieces.

A pattern is the text that a template writes, with one character, a hole, in place of each part that varies.
"""

import re
from functools import lru_cache

# The holes are noncharacters, which Unicode keeps out of interchanged text.
HOLES = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5\ufdd6\ufdd7"
NAME, ID, INDEX, ARGUMENTS, KEY, VALUE, CONTENT, REASONING = tuple(HOLES)
HOLE = re.compile(f"([{HOLES}])")
MAX_KEY_CHARACTERS = 256

_TAG = r"<[^<>\n]{1,80}>|\[/?[A-Z][A-Z_ ]{2,40}\]"
TAG = re.compile(_TAG)
MARKER = re.compile(r"\S{3}")  # A text without a match could be mere punctuation.
# A word between two tags, as in `<|open|>think<|sep|>`, makes one marker with them. A role does not.
_UNIT = re.compile(rf"(?:{_TAG})(?:(?!assistant)[a-z_]+(?:{_TAG})?)?|\w+|.", re.DOTALL)
_ATOM = re.compile(rf'[{HOLES}]|{_TAG}|[{{}}\[\],:"<]|[^\s{{}}\[\],:"<{HOLES}]+')


def units(pattern: str) -> list[str]:
    """Cuts a pattern into markers, words and single characters, none of which a comparison may split."""
    return _UNIT.findall(pattern)


def common_start(*patterns: str) -> str:
    """Returns the units with which all the patterns begin."""
    return "".join(_alike([units(pattern) for pattern in patterns]))


def common_end(*patterns: str) -> str:
    """Returns the units with which all the patterns end."""
    return "".join(reversed(_alike([units(pattern)[::-1] for pattern in patterns])))


def _alike(sequences: list[list[str]]) -> list[str]:
    shared = []
    for first, *others in zip(*sequences, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared


@lru_cache(1024)
def atoms(pattern: str) -> tuple[str, ...]:
    """Returns a pattern's holes and pieces of text, between which a model may vary the white space."""
    return tuple(atom for piece in HOLE.split(pattern) for atom in _ATOM.findall(piece))


def leading_space(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def trailing_space(pattern: str) -> str:
    return pattern[len(pattern.rstrip()) :]
