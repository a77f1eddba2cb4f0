"""What each value of `tokenizer.ggml.pre` stands for.

A GGUF only names the way in which text is cut into words before merging. The converter looks up the name
from a tokenizer.json's patterns, and the tokenizer looks up the patterns from the name.
"""

from dataclasses import dataclass

DIGIT = r"\p{N}"
DIGITS = r"\p{N}+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3_WORDS = "|".join(
    ["(?i:'s|'t|'re|'ve|'m|'ll|'d)", _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]
)
_TEKKEN_WORDS = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        DIGIT,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each in turn cuts its matches out of the pieces that the last one left
    keeps_known_words: bool = False  # a word that is a token is not built up from merges
    adds_bos: bool = False  # where the GGUF does not say


_LLAMA3 = PreTokenizer((_LLAMA3_WORDS,), keeps_known_words=True, adds_bos=True)

# Of the names for one thing, the converter writes the first.
PRE_TOKENIZERS = {
    "smollm": PreTokenizer((DIGIT, GPT2_WORDS)),
    "starcoder": PreTokenizer((DIGIT, GPT2_WORDS)),
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "tekken": PreTokenizer((_TEKKEN_WORDS,), keeps_known_words=True, adds_bos=True),
    "deepseek-coder": PreTokenizer(
        ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, DIGITS, "[0-9][0-9][0-9]")),
}
