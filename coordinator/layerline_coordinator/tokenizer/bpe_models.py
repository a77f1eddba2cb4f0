"""Builds GGUF's tokenizers, byte-level BPE and SentencePiece, for the `tokenizers` library."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from gguf.constants import TokenType
from tokenizers import Regex, models, normalizers, pre_tokenizers

from layerline.convert.tokenizer.byte_level import spell_bytes
from layerline.convert.tokenizer.pretokenizers import PRE_TOKENIZERS
from layerline.convert.tokenizer.tokenizer_json import SPACE_MARK
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.gguf_vocabulary import Vocabulary, damaged

_log = logging.getLogger(__name__)

_LONGEST_PIECE = 512  # This is SentencePiece's own limit.
_MAX_MERGES = 1 << 22
_REMEDY = "supply the model's tokenizer.json"
# The ids of these tokens identify a family's vocabulary, and fine-tunes leave them alone.
_LANDMARKS = {
    "llama-bpe": {128000: "<|begin_of_text|>"},
    "qwen2": {151643: "<|endoftext|>"},
    "deepseek-llm": {100000: "<\uff5cbegin\u2581of\u2581sentence\uff5c>"},
    "deepseek-coder": {32013: "<\uff5cbegin\u2581of\u2581sentence\uff5c>"},
    "gpt-2": {50256: "<|endoftext|>"},
    "starcoder": {0: "<|endoftext|>", 1: "<fim_prefix>"},
    "smollm": {0: "<|endoftext|>", 3: "<repo_name>"},
}


@dataclass(frozen=True)
class TokenizerParts:
    """Holds the parts from which a `tokenizers.Tokenizer` is assembled."""

    model: models.Model
    normalizer: normalizers.Normalizer | None
    pre_tokenizer: pre_tokenizers.PreTokenizer | None
    spell: Callable[[str], bytes]  # It returns the bytes that an ordinary token stands for.
    adds_bos: bool  # It applies where no file says whether to add BOS.
    warning: str = ""


def build_parts(vocabulary: Vocabulary) -> TokenizerParts:
    """Builds the parts for a GGUF's vocabulary. Raises `UnsupportedModel` or `InvalidModel`."""
    if vocabulary.kind in ("llama", "gemma4"):
        return _sentencepiece(vocabulary)
    if vocabulary.kind == "gpt2":
        return _byte_level(vocabulary)
    raise LayerlineError(
        "UnsupportedModel",
        f"tokenizer {vocabulary.kind!r:.80} is not supported, only 'llama' and 'gemma4' (SentencePiece) "
        f"and 'gpt2' (byte-level): {_REMEDY}",
    )


def spell_pieces(token: str) -> bytes:
    """Returns the bytes that a token of a SentencePiece vocabulary stands for."""
    return token.replace(SPACE_MARK, " ").encode()


def _byte_level(vocabulary: Vocabulary) -> TokenizerParts:
    name, warning = (vocabulary.pre, "") if vocabulary.pre else _inferred_pre_tokenizer(vocabulary.tokens)
    if warning:
        _log.warning("%s", warning)
    words = PRE_TOKENIZERS.get(name)
    if words is None:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise LayerlineError(
            "UnsupportedModel",
            f"pre-tokenizer {vocabulary.pre!r:.80} is not supported, only {known}: {_REMEDY}",
        )
    ids = _ids(vocabulary)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.linear_patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return TokenizerParts(
        models.BPE(ids, _listed_merges(vocabulary, ids), ignore_merges=words.keeps_known_words),
        None,
        pre_tokenizers.Sequence([*splits, to_bytes]),
        spell_bytes,
        words.adds_bos,
        warning,
    )


def _inferred_pre_tokenizer(tokens: list[str]) -> tuple[str, str]:
    """Returns a pre-tokenizer's name for a file from before GGUF had that key, and a warning that says so."""
    for name, landmarks in _LANDMARKS.items():
        if all(tokens[token_id : token_id + 1] == [token] for token_id, token in landmarks.items()):
            outcome = f"it is read as {name}, whose vocabulary it has. To be sure, {_REMEDY}"
            break
    else:
        name, outcome = "default", f"its output may be worse: {_REMEDY}"
    return name, f"the model names no pre-tokenizer, so {outcome}"


def _sentencepiece(vocabulary: Vocabulary) -> TokenizerParts:
    ids = _ids(vocabulary)
    unknown = vocabulary.tokens[vocabulary.roles["unk_token"]] if "unk_token" in vocabulary.roles else None
    # Gemma 4 is published as a list of merges, and its scores are all the same.
    merges = (_listed_merges if vocabulary.kind == "gemma4" else _merges_by_score)(vocabulary, ids)
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE_MARK)]
    if vocabulary.adds_space_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
    return TokenizerParts(
        models.BPE(ids, merges, unk_token=unknown, byte_fallback=True),
        normalizers.Sequence(steps),
        None,
        spell_pieces,
        adds_bos=True,
    )


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens)}


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    if not vocabulary.merges:
        raise damaged("merges", "this kind of vocabulary needs them")
    merges = []
    for merge in vocabulary.merges:
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise damaged("merges", f"{merge!r:.80} does not join two tokens into a third")
        # The pairs use the vocabulary's own strings, so that they take no second copy of them.
        merges.append((vocabulary.tokens[ids[left]], vocabulary.tokens[ids[right]]))
    return merges


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Derives BPE merges from scores. SentencePiece joins the two neighbours that make the best token."""
    tokens, scores = vocabulary.tokens, vocabulary.scores
    if not scores:
        raise damaged("scores", "a SentencePiece vocabulary needs them")
    made = [
        i for i, kind in enumerate(vocabulary.types) if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)
    ]
    if len({scores[i] for i in made}) == 1:
        # llama.cpp's converter writes one score for all when it has no tokenizer.model. The ids are still
        # in the order of the true scores, but for runs of spaces, which came last.
        scores = [-i if token.strip(SPACE_MARK) else -math.inf for i, token in enumerate(tokens)]
    made.sort(key=scores.__getitem__, reverse=True)
    merges: list[tuple[str, str]] = []
    for _, tied in itertools.groupby(made, scores.__getitem__):
        pairs = []
        for token in map(tokens.__getitem__, tied):
            if len(token) > _LONGEST_PIECE:
                raise damaged(
                    "tokens", f"one has {len(token):,} characters, and the limit is {_LONGEST_PIECE}"
                )
            for cut in range(1, len(token)):
                if (left := token[:cut]) in ids and (right := token[cut:]) in ids:
                    pairs.append((tokens[ids[left]], tokens[ids[right]]))
            if len(merges) + len(pairs) > _MAX_MERGES:
                raise damaged("tokens", f"they can be joined in more than {_MAX_MERGES:,} ways")
        # On a tie SentencePiece takes the leftmost pair, so a run of spaces grows from its left end.
        merges += sorted(pairs, key=lambda pair: -len(pair[0]))
    return merges
