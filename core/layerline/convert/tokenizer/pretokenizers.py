"""What each value of `tokenizer.ggml.pre` stands for.

A GGUF only names the way in which text is cut into words before merging. The converter looks up the name
from a tokenizer.json's patterns, and the tokenizer looks up the patterns from the name. So each pattern is
spelled as its publisher spells it, with line breaks as escapes.
"""

from dataclasses import dataclass

DIGIT = r"\p{N}"
DIGITS = r"\p{N}+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LINE_BREAK = r"[\r\n]"
_LAST_SPACES = r"\s+$"
_ASIAN_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# Most of the letters that have a case, but no Unicode property gives exactly these.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d"
    "\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb"
    "\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4"
    "\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)


def _whole_words(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _words_cut_at_capitals(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_QWEN35_WORDS = "|".join(
    [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
_UPPER_BUT_HAN, _LOWER_BUT_HAN = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER_BUT_HAN}*{_LOWER_BUT_HAN}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER_BUT_HAN}+{_LOWER_BUT_HAN}*{_CONTRACTION}?",
        _THREE_DIGITS,
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)
_DEEPSEEK_V2 = (
    _LINE_BREAK,
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    _LAST_SPACES,
    _ASIAN_SCRIPTS,
    DIGITS,
)
_DEEPSEEK_V3_WORDS = "|".join(
    [
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)


@dataclass(frozen=True)
class PreTokenizer:
    """How a byte-level tokenizer cuts text into words before it merges."""

    patterns: tuple[str, ...]  # each in turn cuts its matches out of the pieces that the last one left
    keeps_known_words: bool = False  # a word that is a token is not built up from merges
    adds_bos: bool = False  # the default where the GGUF does not say

    @property
    def linear_patterns(self) -> list[str]:
        """Patterns that make the same cuts, without a search from each space of a run to the run's end."""
        return [rf"(?<!\s){pattern}" if pattern == _LAST_SPACES else pattern for pattern in self.patterns]


_LLAMA3 = PreTokenizer((_whole_words(_THREE_DIGITS),), keeps_known_words=True, adds_bos=True)
_CL100K = PreTokenizer(_LLAMA3.patterns)
_QWEN2 = PreTokenizer((_whole_words(DIGIT),))
_GLM = PreTokenizer(_LLAMA3.patterns, keeps_known_words=True)
_TEKKEN = PreTokenizer((_words_cut_at_capitals(DIGIT),), keeps_known_words=True, adds_bos=True)
_O200K = PreTokenizer((_words_cut_at_capitals(_THREE_DIGITS, f"{_CONTRACTION}?"),))
_DEEPSEEK_V3 = PreTokenizer((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_V3_WORDS))

# Where several names have the same entry, the converter writes the first.
PRE_TOKENIZERS = {
    "smollm": PreTokenizer((DIGIT, GPT2_WORDS)),
    "starcoder": PreTokenizer((DIGIT, GPT2_WORDS)),
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "dbrx": _CL100K,  # Phi-4 too
    "smaug-bpe": _CL100K,  # Llama 3 fine-tunes whose tokenizer.json predates `ignore_merges`
    "glm4": _GLM,
    "glm5": _GLM,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": PreTokenizer((_QWEN35_WORDS,)),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,  # llama.cpp's converter gives this name to a tekken tokenizer that adds no BOS
    "gpt-4o": _O200K,
    "minimax-m2": _O200K,
    "llama4": PreTokenizer(_O200K.patterns, keeps_known_words=True),
    "kimi-k2": PreTokenizer((_KIMI_WORDS,), keeps_known_words=True),
    "deepseek-coder": PreTokenizer((_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-v3": _DEEPSEEK_V3,
    "joyai-llm": _DEEPSEEK_V3,
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, DIGITS, "[0-9][0-9][0-9]")),
}
