"""Turns text into the ids that llama.cpp gives for a GGUF, or transformers for a supplied tokenizer.json."""

import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers
from gguf.constants import TokenType

from layerline.convert.tokenizer.tokenizer_json import BYTE_TOKEN
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.bpe_models import TokenizerParts, build_parts, spell_pieces
from layerline_coordinator.tokenizer.gguf_vocabulary import (
    ADDED_TYPES,
    CONTROL_TYPES,
    Vocabulary,
    damaged,
    read_vocabulary,
)
from layerline_coordinator.tokenizer.supplied_files import SuppliedFiles, configured, supplied_config, text_of
from layerline_coordinator.tokenizer.token_table import SLICE_CHARACTERS, TokenOffsets, TokenTable
from layerline_coordinator.tokenizer.tokenizer_json import read_tokenizer_json

_TOKENS_OF_A_CUT = 32  # Cutting a text in two adds fewer tokens than this.
_Token = tuple[int, int, int]  # It holds an id, and where in the text the token starts and stops.


class Tokenizer(TokenTable):
    """Encodes text for one vocabulary. It never changes once built, so threads and models may share it."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        supplied: SuppliedFiles | None = None,
        embeddings: int | None = None,
    ) -> None:
        """Raises `InvalidModel` if the vocabulary has more tokens than the model has `embeddings`."""
        vocabulary, parts = _read(metadata, supplied or {}, embeddings)
        tokens, types, roles = vocabulary.tokens, vocabulary.types, vocabulary.roles
        self._with_control = _assemble(parts, vocabulary, reads_control=True)
        self._without_control = _assemble(parts, vocabulary, reads_control=False)
        self._added = {i for i, kind in enumerate(types) if kind in ADDED_TYPES}
        # Some tokenizers treat the start of a text unlike what follows a token. The anchor is such a token.
        self._anchor = secrets.token_hex(16)
        self._text_only = _without_added_tokens(parts)
        self._text_only.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])
        spellings = [_spell(parts, token, kind) for token, kind in zip(tokens, types, strict=True)]

        adds_bos = parts.adds_bos if vocabulary.adds_bos is None else vocabulary.adds_bos
        self._bos_id = roles.get("bos_token") if adds_bos else None
        self._eos_id = roles.get("eos_token") if vocabulary.adds_eos else None
        super().__init__(
            spellings=spellings,
            special_texts={role: tokens[token_id] for role, token_id in roles.items()},
            controls={tokens[i]: i for i, kind in enumerate(types) if kind in CONTROL_TYPES},
            user_defined=[tokens[i] for i, kind in enumerate(types) if kind == TokenType.USER_DEFINED],
            warning=parts.warning,
            stop_ids=vocabulary.stop_ids,
            suppressed_ids=vocabulary.suppressed,
            adds_space_prefix=vocabulary.adds_space_prefix,
            # A space mark typed as such is longer than a space.
            max_token_bytes=max(
                len(token.encode() if kind in ADDED_TYPES or parts.spell is spell_pieces else spelled) or 1
                for token, kind, spelled in zip(tokens, types, spellings, strict=True)
            ),
        )

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """Returns a text's token ids.

        `add_special` adds BOS and EOS where the model wants them, and `parse_special` reads control tokens.
        """
        encoder = self._with_control if parse_special else self._without_control
        # It is a batch of one, because only the batch methods release the GIL.
        ids: list[int] = encoder.encode_batch_fast([_valid(text)])[0].ids
        if add_special and self._eos_id is not None and ids[-1:] != [self._eos_id]:
            ids.append(self._eos_id)
        return self._with_bos(ids) if add_special else ids

    def encode_prompt(self, text: str, literal: Sequence[int] = ()) -> list[int]:
        """Encodes a text for the model to continue: with one BOS if it wants that, and no added EOS.

        The characters at the `literal` positions are ordinary text, even where they spell a control token.
        """
        if literal:
            return self._with_bos([token_id for token_id, _, _ in self._tokens(text, literal)])
        return self._with_bos(self.encode_sequel(text))

    def encode_sequel(self, text: str) -> list[int]:
        """Encodes a text that follows other tokens, and so gets no BOS."""
        return self.encode(text, add_special=False, parse_special=True)

    def locate(self, text: str, literal: Sequence[int] = ()) -> TokenOffsets:
        """Returns the tokens of `encode_prompt` with their offsets, as arrays, which are quick to send."""
        tokens = list(self._tokens(text, literal))
        ids = self._with_bos([token_id for token_id, _, _ in tokens])
        tokens[:0] = [(0, 0, 0)] * (len(ids) - len(tokens))
        starts, stops = (array("I", [token[side] for token in tokens]) for side in (1, 2))
        return TokenOffsets(array("I", ids), starts, stops)

    def reach(self, text: str, tokens: int) -> int:
        """Returns how many last characters surely make more than `tokens` tokens, or 0 if all may not.

        It encodes a slice at a time and no further than it must, since encoding takes most of a kilobyte for
        each token.
        """
        for end in range(len(text), 0, -SLICE_CHARACTERS):
            start = max(0, end - SLICE_CHARACTERS)
            tokens -= len(self.encode_sequel(text[start:end])) - _TOKENS_OF_A_CUT
            if tokens < 0:
                return len(text) - start
        return 0

    def _tokens(self, text: str, literal: Sequence[int]) -> Iterator[_Token]:
        """Finds the added tokens with the literal characters hidden, and reads again what lies between."""
        hidden = list(_valid(text))
        for position in literal:
            hidden[position] = "\ufffd"
        encoding = self._with_control.encode_batch(["".join(hidden)])[0]
        stretch: list[_Token] = []
        begin = 0
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id not in self._added or _any_within(literal, start, stop):
                stretch.append((token_id, start, stop))
                continue
            yield from self._as_text(text, begin, start) if _any_within(literal, begin, start) else stretch
            yield token_id, start, stop
            stretch, begin = [], stop
        yield from (
            self._as_text(text, begin, len(text)) if _any_within(literal, begin, len(text)) else stretch
        )

    def _as_text(self, text: str, begin: int, end: int) -> Iterator[_Token]:
        """Encodes a part of the text with no added token in it, at its offsets in the whole."""
        anchor = self._anchor if begin else ""
        encoding = self._text_only.encode_batch([anchor + text[begin:end]])[0]
        shift, model = begin - len(anchor), self._text_only.model
        for token_id, (start, stop) in list(zip(encoding.ids, encoding.offsets, strict=True))[bool(anchor) :]:
            start, stop = start + shift, stop + shift
            if token_id in self._added and model.id_to_token(token_id) == text[start:stop]:
                # In some vocabularies the merges lead from a control token's letters to the token.
                for at in range(start, stop):
                    yield from ((piece.id, at, at + 1) for piece in model.tokenize(text[at]))
            else:
                yield token_id, start, stop

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self._bos_id is None or ids[:1] == [self._bos_id] else [self._bos_id, *ids]


def _any_within(positions: Sequence[int], start: int, stop: int) -> bool:
    return bisect_left(positions, start) < bisect_left(positions, stop)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LayerlineError(
            "InvalidRequest", f"the text is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None
    return text


def _read(
    metadata: Mapping[str, Any], supplied: SuppliedFiles, embeddings: int | None
) -> tuple[Vocabulary, TokenizerParts]:
    config = supplied_config(supplied)
    if "tokenizer" in supplied:
        vocabulary, parts = read_tokenizer_json(text_of(supplied, "tokenizer"), metadata, embeddings)
        vocabulary = configured(vocabulary, config)
    else:
        vocabulary = configured(read_vocabulary(metadata), config)
        parts = build_parts(vocabulary)
    if embeddings is not None and len(vocabulary.tokens) > embeddings:
        raise LayerlineError(
            "InvalidModel", f"it has {len(vocabulary.tokens):,} tokens but only {embeddings:,} embeddings"
        )
    return vocabulary, parts


def _without_added_tokens(parts: TokenizerParts) -> tokenizers.Tokenizer:
    """Returns an encoder that knows no added token. The model, which takes the memory, is not copied."""
    encoder = tokenizers.Tokenizer(parts.model)
    encoder.normalizer = parts.normalizer
    encoder.pre_tokenizer = parts.pre_tokenizer
    return encoder


def _assemble(parts: TokenizerParts, vocabulary: Vocabulary, *, reads_control: bool) -> tokenizers.Tokenizer:
    encoder = _without_added_tokens(parts)
    encoder.encode_special_tokens = not reads_control
    # The tokens are added in order, because one that the model lacks gets the next free id.
    encoder.add_tokens(
        [
            tokenizers.AddedToken(
                vocabulary.tokens[token_id],
                special=kind in CONTROL_TYPES,
                **{"normalized": False, **vocabulary.matching.get(token_id, {})},
            )
            for token_id, kind in enumerate(vocabulary.types)
            if kind in ADDED_TYPES
        ]
    )
    return encoder


def _spell(parts: TokenizerParts, token: str, kind: int) -> bytes:
    if kind == TokenType.NORMAL:
        return parts.spell(token)
    if kind == TokenType.USER_DEFINED:
        return spell_pieces(token) if parts.spell is spell_pieces else token.encode()
    if kind != TokenType.BYTE:
        return b""
    if byte := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    raise damaged("tokens", f"{token!r:.80} is marked as a byte and is not like <0x0A>")
