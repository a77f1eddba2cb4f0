"""Checks that a draft model fits its model, and sizes the draft model's KV."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

from gguf.constants import Keys, TokenType

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.models.gguf_header import Header
from layerline.models.layout import Architecture
from layerline.models.registry import read_architecture
from layerline.protocol.plan import pages_for

MAX_SEQUENCES = 16  # the most sequences that it proposes for at once
PASS_TOKENS = 128  # the most tokens in one of its forward passes
_WINDOW_TOKENS = 1024
_POOL_WINDOWS = 4
_RECURRENT_SEQUENCES = 6  # in place of `MAX_SEQUENCES`, since each one's recurrent state takes megabytes
_NOT_TEXT = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED, TokenType.UNKNOWN)


def window_of(draft: Architecture) -> int:
    """Returns the most tokens of one sequence that the draft model holds KV for."""
    return min(draft.context, _WINDOW_TOKENS)


def pool_pages(draft: Architecture) -> int:
    """Returns the size of the draft model's KV pool, which does not depend on the plan."""
    return _POOL_WINDOWS * pages_for(window_of(draft))


def state_slots(draft: Architecture) -> int:
    """Returns how many slots of recurrent state the draft model has.

    A sequence takes two: one for its own tokens, and one that runs ahead through the proposed ones.
    """
    return 2 * _RECURRENT_SEQUENCES * (CacheGroup.STATE in draft.cache_groups)


@contextmanager
def draft_errors() -> Iterator[None]:
    """Marks the errors that are raised inside it as being about the draft model."""
    try:
        yield
    except LayerlineError as error:
        raise LayerlineError(error.reason, f"the draft model: {error}") from None


def checked_draft(model: Header, draft: Header) -> Architecture:
    """Returns the draft model's architecture, or raises `DraftMismatch` if its token ids differ.

    Both headers must have their vocabularies. Only ordinary tokens are compared, because the models of one
    family differ in their padding and special tokens.
    """
    architecture = read_architecture(draft)
    if architecture.disk_tables(range(architecture.layers)):
        raise LayerlineError("UnsupportedModel", "a model with n-gram tables cannot be a draft model")
    ours, theirs = _tokens(draft, "it"), _tokens(model, "the model")
    for token_id, (own, other) in enumerate(zip_longest(ours, theirs, fillvalue=(None, False))):
        if own[0] != other[0] and (own[1] or other[1]):
            raise _mismatch(f"its token {token_id} is {_shown(own[0])} and the model's is {_shown(other[0])}")
    return architecture


def _tokens(header: Header, owner: str) -> list[tuple[object, bool]]:
    """Returns each token with whether it is ordinary text."""
    tokens, types = (header.metadata.get(key) for key in (Keys.Tokenizer.LIST, Keys.Tokenizer.TOKEN_TYPE))
    if not tokens or not isinstance(tokens, list):
        raise _mismatch(f"{owner} has no vocabulary in its GGUF to compare")
    if not isinstance(types, list) or len(types) != len(tokens):
        types = [TokenType.NORMAL] * len(tokens)
    return [(token, kind not in _NOT_TEXT) for token, kind in zip(tokens, types, strict=True)]


def _shown(token: object) -> str:
    return "missing" if token is None else f"{token!r:.60}"


def _mismatch(detail: str) -> LayerlineError:
    return LayerlineError(
        "DraftMismatch", f"{detail}; a draft needs the model's token ids, so take one of the same family"
    )
