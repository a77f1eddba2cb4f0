"""GGUF's two kinds of tokenizer, each as parts for the `tokenizers` library."""

from collections.abc import Callable
from dataclasses import dataclass

from gguf.constants import TokenType
from tokenizers import Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from layerline.convert.pretokenizers import PRE_TOKENIZERS
from layerline.errors import LayerlineError
from layerline_coordinator.text.vocabulary import Vocabulary, damaged

_SPACE_MARK = "\u2581"
_LONGEST_PIECE = 512  # SentencePiece's own limit
# A byte-level token shows a byte that Latin-1 cannot print as the next unused character from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_SHOWN_TO_BYTE = dict(enumerate(_UNPRINTABLE, start=0x100))


@dataclass(frozen=True)
class Scheme:
    model: BPE
    normalizer: normalizers.Normalizer
    pre_tokenizer: pre_tokenizers.PreTokenizer
    spell: Callable[[str], bytes]  # the bytes that an ordinary token stands for
    adds_bos: bool  # where the GGUF does not say


def byte_level(vocabulary: Vocabulary) -> Scheme:
    words = PRE_TOKENIZERS.get(vocabulary.pre)
    if words is None:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise LayerlineError(
            "UnsupportedModel", f"pre-tokenizer {vocabulary.pre!r:.80} is not supported, only {known}"
        )
    if not vocabulary.merges:
        raise damaged("merges", "a byte-level vocabulary needs them")
    ids = _ids(vocabulary)
    merges = []
    for merge in vocabulary.merges:
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise damaged("merges", f"{merge!r:.80} does not join two tokens into a third")
        # The vocabulary's own strings, so that the pairs take no second copy of them.
        merges.append((vocabulary.tokens[ids[left]], vocabulary.tokens[ids[right]]))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return Scheme(
        BPE(ids, merges, ignore_merges=words.keeps_known_words),
        normalizers.Sequence([]),
        pre_tokenizers.Sequence([*splits, to_bytes]),
        _spell_bytes,
        words.adds_bos,
    )


def sentencepiece(vocabulary: Vocabulary) -> Scheme:
    ids = _ids(vocabulary)
    unknown = vocabulary.tokens[vocabulary.unknown_token_id or 0]
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE_MARK)]
    if vocabulary.add_space_prefix:
        steps.append(normalizers.Prepend(_SPACE_MARK))
    return Scheme(
        BPE(ids, _merges_by_score(vocabulary, ids), unk_token=unknown, byte_fallback=True),
        normalizers.Sequence(steps),
        pre_tokenizers.Sequence([]),
        lambda token: token.replace(_SPACE_MARK, " ").encode(),
        adds_bos=True,
    )


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens)}


def _spell_bytes(token: str) -> bytes:
    try:
        return token.translate(_SHOWN_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # added as plain text, and not marked so
        return token.encode()


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best-scored token."""
    if not vocabulary.scores:
        raise damaged("scores", "a SentencePiece vocabulary needs them")
    ranked = []
    for token, score, kind in zip(vocabulary.tokens, vocabulary.scores, vocabulary.types, strict=True):
        if kind != TokenType.NORMAL:
            continue
        if len(token) > _LONGEST_PIECE:
            raise damaged("tokens", f"one has {len(token):,} characters, and the limit is {_LONGEST_PIECE}")
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ids and right in ids:
                # On a tie it takes the leftmost pair, so a run of spaces grows from its left end.
                ranked.append((-score, -cut, left, right))
    ranked.sort()
    return [(left, right) for _, _, left, right in ranked]
