"""Speeds up the import of torch or the web server, which takes most of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which would search in vain among the objects that modules keep."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
