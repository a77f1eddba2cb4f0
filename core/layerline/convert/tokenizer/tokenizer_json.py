"""Reads tokenizer.json, and recognises which of GGUF's two kinds of tokenizer it describes."""

import re

from pydantic import AliasChoices, Field, NonNegativeInt
from tokenizers.models import BPE

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.tokenizer.pretokenizers import DIGIT, DIGITS, GPT2_WORDS, PRE_TOKENIZERS
from layerline.record import Record

SPACE_MARK = "\u2581"
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SPLIT_AT_SPACES = ("Split", {"String": " "}, False)
_TWO_DIGITS = re.compile("[0-9]{2}")


class Step(Record):
    """A normalizer, a pre-tokenizer or a post-processor, with the fields of all the types that we know."""

    type: str
    steps: list["Step"] = Field(
        [], validation_alias=AliasChoices("normalizers", "pretokenizers", "processors")
    )
    pattern: dict[str, str] | None = None
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool = False
    content: str = ""
    prepend: str = ""
    replacement: str = ""
    prepend_scheme: str = "always"
    split: bool = True
    single: tuple[dict[str, object], ...] = ()


class AddedToken(Record):
    """A token that is matched in the text before merging."""

    id: NonNegativeInt
    content: str
    special: bool = False


class Model(Record):
    """The vocabulary and merges of a tokenizer.json."""

    type: str = "BPE"
    vocab: dict[str, NonNegativeInt] | list[object]
    merges: tuple[str | tuple[str, str], ...] = ()
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class TokenizerFile(Record):
    """A tokenizer.json. Its methods raise if a GGUF cannot describe what it does."""

    model: Model
    added_tokens: tuple[AddedToken, ...] = ()
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def token_ids(self) -> dict[str, int]:
        model = self.model
        if model.type != "BPE" or isinstance(model.vocab, list):
            raise unsupported(f"its tokenizer is of type {model.type:.40}; only BPE is converted")
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            raise unsupported("its tokenizer has a continuing_subword_prefix or an end_of_word_suffix")
        return model.vocab | {token.content: token.id for token in self.added_tokens}

    def merges(self) -> list[tuple[str, str]]:
        """Returns the checked merges as pairs, which older files write as one string each."""
        pairs = (
            merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in self.model.merges
        )
        ids, merges = self.token_ids(), list(pairs)
        if not merges:
            raise invalid("tokenizer.json has no merges")
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise invalid(
                    f"tokenizer.json merges {left!r:.40} and {right!r:.40} but lacks a token for it"
                )
        return merges

    def pre_tokenizer_name(self) -> str:
        """Returns the value of `tokenizer.ggml.pre` that stands for a byte-level tokenizer's steps."""
        for step in _flatten(self.normalizer):
            # Qwen has NFC. A GGUF cannot say so, but it changes nothing in text that is composed already.
            if step.type != "NFC":
                raise _unknown(step)
        steps = _flatten(self.pre_tokenizer)
        if not steps or steps[-1].type != "ByteLevel":
            raise unsupported("its tokenizer is neither byte-level nor SentencePiece with byte fallback")
        patterns = tuple(pattern for step in steps for pattern in _patterns(step))
        names = _names_for(patterns)
        if not names and patterns[-1:] == (DIGIT,) and not any(map(_TWO_DIGITS.search, self._words())):
            # DeepSeek V2 cuts out each digit, while its name in a GGUF stands for cutting out whole numbers.
            # The two agree because no token has two digits.
            names = _names_for((*patterns[:-1], DIGITS))
        if not names:
            raise unsupported(f"its pre-tokenizer is unknown: it splits text at {patterns!r:.300}")
        if names[0] == "gpt-4o" and not self._word_that_merges_miss():
            return names[0]  # gpt-oss sets `ignore_merges` to no effect, and goes by this name.
        for name in names:
            if PRE_TOKENIZERS[name].keeps_known_words == self.model.ignore_merges:
                return name
        if word := self._word_that_merges_miss():
            raise unsupported(
                f"its tokenizer's ignore_merges differs from that of {names[0]!r}, "
                f"which changes how {word!r:.40} is read"
            )
        return names[0]

    def _words(self) -> list[str]:
        added = {token.content for token in self.added_tokens}
        return [word for word in self.token_ids() if word not in added]

    def _word_that_merges_miss(self) -> str | None:
        """Returns a token that the merges do not build. Without one, `ignore_merges` changes nothing."""
        merging = BPE(self.token_ids(), self.merges(), cache_capacity=0)
        return next((word for word in self._words() if len(merging.tokenize(word)) != 1), None)

    def adds_space_prefix(self) -> bool:
        """Returns whether a SentencePiece tokenizer puts a space before the text."""
        marks_spaces = adds_prefix = False
        for step in _flatten(self.normalizer) + _flatten(self.pre_tokenizer):
            if step.type == "Prepend" and step.prepend == SPACE_MARK:
                adds_prefix = True
            elif step.type == "Replace" and (step.pattern, step.content) == ({"String": " "}, SPACE_MARK):
                marks_spaces = True
            elif step.type == "Metaspace" and step.replacement == SPACE_MARK and not step.split:
                marks_spaces = True
                adds_prefix |= step.prepend_scheme != "never"
            # Gemma's tokenizer splits at spaces after it has replaced them all, which does nothing.
            elif not (marks_spaces and (step.type, step.pattern, step.invert) == _SPLIT_AT_SPACES):
                raise _unknown(step)
        if not marks_spaces:
            raise unsupported(
                "its tokenizer has byte fallback but does not mark spaces as SentencePiece does"
            )
        return adds_prefix

    def adds_token_at(self, position: int) -> bool:
        """Returns whether a special token is put first (0) or last (-1) in every text."""
        return any(
            "SpecialToken" in step.single[position] for step in _flatten(self.post_processor) if step.single
        )


def _flatten(step: Step | None) -> list[Step]:
    if step is None:
        return []
    return [leaf for inner in step.steps for leaf in _flatten(inner)] if step.type == "Sequence" else [step]


def _names_for(patterns: tuple[str, ...]) -> list[str]:
    return [name for name, known in PRE_TOKENIZERS.items() if known.patterns == patterns]


def _patterns(step: Step) -> list[str]:
    """Returns the regexes at which a pre-tokenizer's step cuts, or raises if the step is unknown."""
    regex = (step.pattern or {}).get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    # Phi-4 keeps only the matches. The known patterns that have this class match all of a text.
    keeps_matches = (step.behavior, step.invert) == ("Removed", True) and r"[^\s\p{L}\p{N}]" in regex
    if step.type == "Split" and regex and (step.behavior == "Isolated" or keeps_matches):
        return [regex]
    if step.type == "Digits":
        return [DIGIT if step.individual_digits else DIGITS]
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return [GPT2_WORDS] if step.use_regex else []
    raise _unknown(step)


def _unknown(step: Step) -> Exception:
    described = step.model_dump_json(exclude_unset=True)
    return unsupported(f"GGUF cannot describe this step of its tokenizer: {described:.300}")
