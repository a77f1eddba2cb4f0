"""Runs chat templates as transformers does, in a process of their own, since they are a stranger's code.

Jinja's sandbox hides Python from a template, but cannot stop one long step, such as `9 ** 9 ** 9`. So the
kernel limits this process's time and memory. It replies to each line of JSON with a line of JSON, until its
input ends.
"""

import functools
import importlib
import io
import json
import resource
import signal
import sys
import time
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

import psutil
from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

MAX_OUTPUT_CHARACTERS = 1 << 24
MAX_MEMORY_MIB = 256
# Jinja imports these only when it needs them, by which time no file can be opened.
_LATE_IMPORTS = (
    "encodings.unicode_escape",
    "jinja2.constants",
    "jinja2.debug",
    "pprint",
    "textwrap",
    "unicodedata",
)


class _TooLong(Exception):
    """The template's output has passed its limit."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(SandboxedEnvironment):
    """Reads a namespace without the sandbox's checks, which its values passed before they were put there.

    Templates such as Gemma 4's read one for every pair of messages, and would otherwise run out of time.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if value is not None and not callable(value):
                return value
        return super().getattr(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML. It also takes the result of `map`."""
    value = list(value) if isinstance(value, GeneratorType) else value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(8)
def _compile(source: str) -> Template:
    # Unlike transformers, this lets a template change its lists, as Kimi's do. No value outlives a rendering.
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any] | None) -> str:
    template, text = _compile(source), io.StringIO()
    for piece in () if variables is None else template.generate(variables):
        if text.tell() + len(piece) > MAX_OUTPUT_CHARACTERS:
            raise _TooLong
        text.write(piece)
    return text.getvalue()


def _reply_to(line: bytes) -> str:
    try:
        request = json.loads(line)
        # SIGPROF ends the process wherever it is. It counts CPU time, so a busy machine fails no request.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        return json.dumps({"text": _render(request["source"], request["variables"])})
    except MemoryError:
        return json.dumps({"problem": f"it needs more than {MAX_MEMORY_MIB} MiB of memory", "limit": True})
    except _TooLong:
        problem = f"its output is longer than {MAX_OUTPUT_CHARACTERS:,} characters"
        return json.dumps({"problem": problem, "limit": True})
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message!s:.500}"
    except Exception as error:  # A template can raise whatever an expression can.
        problem = f"{error!s:.500}"
    return json.dumps({"problem": problem})


def _confine() -> None:
    """Limits the process's memory and forbids it to open files or sockets, should a template escape Jinja."""
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    time.tzset()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    memory = psutil.Process().memory_info().vms + (MAX_MEMORY_MIB << 20)
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    if inherited == resource.RLIM_INFINITY or memory < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    for limit in (resource.RLIMIT_CORE, resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE):
        resource.setrlimit(limit, (0, 0))


def main() -> None:
    _confine()
    for line in sys.stdin.buffer:
        print(_reply_to(line), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
