"""Reads tokenizer.json, and recognises which of GGUF's two kinds of tokenizer it describes."""

from pydantic import AliasChoices, Field, NonNegativeInt

from layerline.convert.files import unsupported
from layerline.convert.pretokenizers import DIGIT, DIGITS, GPT2_WORDS, PRE_TOKENIZERS
from layerline.record import Record

_SPACE_MARK = "\u2581"


class Step(Record):
    """A normalizer, a pre-tokenizer or a post-processor: the fields of all the types that we know."""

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
    id: NonNegativeInt
    content: str
    special: bool = False


class Model(Record):
    type: str = "BPE"
    vocab: dict[str, NonNegativeInt] | list[object]
    merges: tuple[str | tuple[str, str], ...] = ()
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class TokenizerFile(Record):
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

    def merges(self) -> list[str]:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in self.model.merges]

    def pre_tokenizer_name(self) -> str:
        """For a byte-level vocabulary."""
        if normalizers := _flatten(self.normalizer):
            raise _unknown(normalizers[0])
        steps = _flatten(self.pre_tokenizer)
        if not steps or steps[-1].type != "ByteLevel":
            raise unsupported("its tokenizer is neither byte-level nor SentencePiece with byte fallback")
        patterns = tuple(pattern for step in steps for pattern in _patterns(step))
        for name, known in PRE_TOKENIZERS.items():
            if known.patterns == patterns and (known.keeps_known_words or not self.model.ignore_merges):
                return name
        ignoring = " and sets ignore_merges" if self.model.ignore_merges else ""
        raise unsupported(f"its pre-tokenizer is unknown: it splits text at {patterns!r:.300}{ignoring}")

    def adds_space_prefix(self) -> bool:
        """For a SentencePiece vocabulary."""
        marks_spaces = adds_prefix = False
        for step in _flatten(self.normalizer) + _flatten(self.pre_tokenizer):
            if step.type == "Prepend" and step.prepend == _SPACE_MARK:
                adds_prefix = True
            elif step.type == "Replace" and (step.pattern, step.content) == ({"String": " "}, _SPACE_MARK):
                marks_spaces = True
            elif step.type == "Metaspace" and step.replacement == _SPACE_MARK and not step.split:
                marks_spaces = True
                adds_prefix |= step.prepend_scheme != "never"
            else:
                raise _unknown(step)
        if not marks_spaces:
            raise unsupported(
                "its tokenizer has byte fallback but does not mark spaces as SentencePiece does"
            )
        return adds_prefix

    def adds_token_at(self, position: int) -> bool:
        """Whether a special token is put first (0) or last (-1) in every text."""
        return any(
            "SpecialToken" in step.single[position] for step in _flatten(self.post_processor) if step.single
        )


def _flatten(step: Step | None) -> list[Step]:
    if step is None:
        return []
    return [leaf for inner in step.steps for leaf in _flatten(inner)] if step.type == "Sequence" else [step]


def _patterns(step: Step) -> list[str]:
    regex = (step.pattern or {}).get("Regex")
    if step.type == "Split" and step.behavior == "Isolated" and not step.invert and regex:
        return [regex]
    if step.type == "Digits":
        return [DIGIT if step.individual_digits else DIGITS]
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return [GPT2_WORDS] if step.use_regex else []
    raise _unknown(step)


def _unknown(step: Step) -> Exception:
    described = step.model_dump_json(exclude_unset=True)
    return unsupported(f"GGUF cannot describe this step of its tokenizer: {described:.300}")
