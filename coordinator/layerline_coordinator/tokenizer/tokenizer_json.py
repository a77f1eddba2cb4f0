"""Reads a tokenizer.json that the user supplies.

It runs as it is written, once it is seen to suit the model.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
from gguf.constants import TokenType

from layerline.convert.tokenizer.byte_level import spell_bytes
from layerline.convert.tokenizer.tokenizer_json import BYTE_TOKEN
from layerline.errors import LayerlineError
from layerline.models.gguf_header import MAX_VOCABULARY_ITEMS
from layerline_coordinator.tokenizer.bpe_models import TokenizerParts, spell_pieces
from layerline_coordinator.tokenizer.gguf_vocabulary import (
    ADDED_TYPES,
    Vocabulary,
    has_vocabulary,
    read_vocabulary,
)
from layerline_coordinator.tokenizer.supplied_files import unusable

_MATCHING_OPTIONS = ("lstrip", "rstrip", "single_word", "normalized")
_PLACEHOLDER = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # Converters give these names to a row that has no token.
_PROBE = "a b"


def read_tokenizer_json(
    text: str, metadata: Mapping[str, Any], embeddings: int | None
) -> tuple[Vocabulary, TokenizerParts]:
    """Returns the file's vocabulary and parts, or raises if it is invalid or not this model's.

    What the file does not say, such as which tokens end a turn, still comes from the GGUF.
    """
    own = read_vocabulary(metadata) if has_vocabulary(metadata) else Vocabulary([], [])
    try:
        loaded = tokenizers.Tokenizer.from_str(text)
        loaded.no_padding()
        loaded.no_truncation()
        if isinstance(loaded.model, tokenizers.models.BPE):
            loaded.model.dropout = None
        loaded.encode("\U0010fffd")  # This fails if the file has no token for unknown characters.
        probe = loaded.encode(_PROBE)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # The library's panics are not Exceptions.
        raise unusable("tokenizer", f"it is not a valid tokenizer.json: {error!s:.200}") from None

    rows = embeddings or len(own.tokens) or MAX_VOCABULARY_ITEMS
    added = {i: token for i, token in loaded.get_added_tokens_decoder().items() if i < rows}
    tokens, types = _token_table(loaded, added, rows, len(own.tokens))
    if not own.tokens and embeddings and 2 * len(tokens) < embeddings:
        raise _unsuited(f"it has {len(tokens):,} tokens for {embeddings:,} embeddings")
    _check_same_meanings(own, tokens, types)
    if max(probe.ids, default=0) >= len(tokens):
        raise _unsuited(f"it adds token {max(probe.ids):,} to every text, and has no embedding for it")

    inner = [tokens[i] for i, part in zip(probe.ids, probe.sequence_ids, strict=True) if part is not None]
    spell, adds_space_prefix = _find_spelling(inner)
    puts_first, puts_last = probe.sequence_ids[0] is None, probe.sequence_ids[-1] is None
    roles = dict(own.roles)
    if puts_first:
        roles["bos_token"] = probe.ids[0]
    if puts_last:
        roles["eos_token"] = probe.ids[-1]
    vocabulary = Vocabulary(
        tokens,
        types,
        roles=roles,
        declared_ends=own.declared_ends,
        suppressed=own.suppressed,
        # DeepSeek's file leaves BOS to the config, and so to the GGUF.
        adds_bos=puts_first or own.adds_bos,
        adds_eos=puts_last,
        adds_space_prefix=adds_space_prefix,
        matching={
            i: {name: getattr(token, name) for name in _MATCHING_OPTIONS} for i, token in added.items()
        },
    )
    return vocabulary, TokenizerParts(
        loaded.model, loaded.normalizer, loaded.pre_tokenizer, spell, adds_bos=False
    )


def _unsuited(detail: str) -> LayerlineError:
    return LayerlineError("InvalidModel", f"the supplied tokenizer is not this model's: {detail}")


def _token_table(
    loaded: tokenizers.Tokenizer, added: Mapping[int, tokenizers.AddedToken], rows: int, at_least: int
) -> tuple[list[str], list[int]]:
    count = loaded.get_vocab_size(with_added_tokens=False)
    if count > rows:
        raise _unsuited(f"it has {count:,} tokens, and the model has room for {rows:,}")
    # The tokens are read one by one, because the whole vocabulary at once would hold the GIL for long.
    tokens = [loaded.model.id_to_token(token_id) for token_id in range(count)]
    if None in tokens:
        raise unusable("tokenizer", f"it has no token {tokens.index(None):,}, though it has later ones")
    types: list[int] = [
        TokenType.BYTE if BYTE_TOKEN.fullmatch(token) else TokenType.NORMAL for token in tokens
    ]
    missing = max(at_least, max(added, default=0) + 1) - count
    tokens += [""] * missing
    types += [TokenType.UNUSED] * missing
    for token_id, token in added.items():
        tokens[token_id] = token.content
        if types[token_id] != TokenType.BYTE:
            types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return tokens, types


def _check_same_meanings(own: Vocabulary, tokens: list[str], types: list[int]) -> None:
    """Raises unless the file's ids mean what they mean in the GGUF.

    Fine-tunes rename reserved tokens and fill empty rows. Nothing else may change, move or go.
    """
    changed = [i for i, token in enumerate(own.tokens) if spell_pieces(token) != spell_pieces(tokens[i])]
    former_ids = {own.tokens[i]: i for i in changed}
    for token_id in changed:
        token, former, former_type = tokens[token_id], own.tokens[token_id], own.declared_types[token_id]
        if token and token in former_ids:
            raise _unsuited(f"{token!r:.60} is its token {token_id}, and the model's {former_ids[token]}")
        if former_type == TokenType.UNUSED or _PLACEHOLDER.fullmatch(former):
            continue
        if not token:
            raise _unsuited(f"it lacks the model's token {token_id}, {former!r:.60}")
        if former_type not in ADDED_TYPES and types[token_id] != TokenType.CONTROL:
            raise _unsuited(f"its token {token_id} is {token!r:.60}, and the model's is {former!r:.60}")


def _find_spelling(probe: list[str]) -> tuple[Callable[[str], bytes], bool]:
    """Infers from the probe's tokens how tokens spell text, and whether a space is put before it."""
    for spell in (spell_bytes, spell_pieces):
        spelled = b"".join(bytes.fromhex(t[3:5]) if BYTE_TOKEN.fullmatch(t) else spell(t) for t in probe)
        if spelled.removeprefix(b" ") == _PROBE.encode():
            return spell, spelled.startswith(b" ")
    raise LayerlineError(
        "UnsupportedModel",
        "the supplied tokenizer is neither byte-level nor SentencePiece: "
        f"it reads {_PROBE!r} as {probe!r:.80}",
    )
