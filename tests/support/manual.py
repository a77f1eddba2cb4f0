"""The manual's code blocks."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Returns each command as its words, with the page's variables filled in."""
    variables = {}
    for line in "".join(blocks(page)).replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda match: variables.get(match[1], match[0]), line)
        if assignment := re.fullmatch(r"(?:export )?(\w+)=(\S+)", line.partition(" #")[0].strip()):
            variables[assignment[1]] = assignment[2]
        elif words := [word for word in shlex.split(line, comments=True) if word != "&"]:
            yield words
