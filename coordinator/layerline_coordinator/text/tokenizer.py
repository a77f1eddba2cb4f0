"""Turns text into the token ids that llama.cpp would give for the same GGUF."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf.constants import TokenType

from layerline.errors import LayerlineError
from layerline_coordinator.text.scheme import Scheme, byte_level, sentencepiece
from layerline_coordinator.text.vocabulary import damaged, read_vocabulary

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_CONTROL, TokenType.USER_DEFINED)
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Never changes once built, so threads may share it."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        vocabulary = read_vocabulary(metadata)
        scheme = sentencepiece(vocabulary) if vocabulary.is_sentencepiece else byte_level(vocabulary)
        tokens, types = vocabulary.tokens, vocabulary.types
        added = [token_id for token_id, kind in enumerate(types) if kind in _ADDED]
        self._with_control = _assemble(scheme, [tokens[i] for i in added])
        self._without_control = _assemble(scheme, [tokens[i] for i in added if types[i] not in _CONTROL])
        self._bytes = [_spell(scheme, token, kind) for token, kind in zip(tokens, types, strict=True)]

        bos, eos = vocabulary.bos_token_id, vocabulary.eos_token_id
        adds_bos = scheme.adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
        self._first = bos if adds_bos else None
        self._last = eos if vocabulary.add_eos_token else None
        self.bos_text = "" if bos is None else tokens[bos]
        self.eos_text = "" if eos is None else tokens[eos]
        self.vocabulary_size = len(tokens)
        self.stop_ids = vocabulary.stop_ids
        self.adds_space_prefix = vocabulary.is_sentencepiece and vocabulary.add_space_prefix
        # The most UTF-8 input that one token takes up. A space mark typed as such is longer than a space.
        typed = tokens if vocabulary.is_sentencepiece else [tokens[i] for i in added]
        self.max_token_bytes = max(1, *map(len, self._bytes), *(len(token.encode()) for token in typed))

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """`add_special` adds BOS and EOS where the model wants them; `parse_special` reads control tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LayerlineError(
                "InvalidRequest",
                f"the text is not valid Unicode: character {error.start} is a lone surrogate",
            ) from None
        encoder = self._with_control if parse_special else self._without_control
        # A batch of one, because only the batch methods release the GIL.
        ids: list[int] = encoder.encode_batch_fast([text])[0].ids
        if add_special and self._last is not None and ids[-1:] != [self._last]:
            ids.append(self._last)
        if add_special and self._first is not None and ids[:1] != [self._first]:
            ids.insert(0, self._first)
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for a control token."""
        return self._bytes[token_id]


def _assemble(scheme: Scheme, matched_whole: list[str]) -> tokenizers.Tokenizer:
    """The model, which is what takes memory, is shared and not copied."""
    encoder = tokenizers.Tokenizer(scheme.model)
    encoder.normalizer = scheme.normalizer
    encoder.pre_tokenizer = scheme.pre_tokenizer
    encoder.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in matched_whole])
    return encoder


def _spell(scheme: Scheme, token: str, kind: int) -> bytes:
    if kind == TokenType.NORMAL:
        return scheme.spell(token)
    if kind == TokenType.USER_DEFINED:
        return token.encode()
    if kind != TokenType.BYTE:
        return b""
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    raise damaged("tokens", f"{token!r:.80} is marked as a byte and is not like <0x0A>")
