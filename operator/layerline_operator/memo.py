"""Caches the results that every reconcile would otherwise compute again."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


def memoize_last(function: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT]:
    """Wraps a function so that a call with the same arguments as the last returns the last result.

    Arguments are compared and not hashed, so they may be dictionaries. Nobody may change them afterwards.
    """
    last: tuple[object, ResultT] | None = None

    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> ResultT:
        nonlocal last
        given = (arguments, named)
        # The newer of equal arguments are kept, since the very same objects compare fastest.
        last = given, last[1] if last and last[0] == given else function(*arguments, **named)
        return last[1]

    return call
