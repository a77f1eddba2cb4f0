"""The `tokenizer.ggml.*` keys of a GGUF, checked."""

from collections.abc import Mapping
from typing import Annotated, Any

from gguf.constants import TokenType
from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from layerline.errors import LayerlineError

_PREFIX = "tokenizer.ggml."
_KINDS = ("llama", "gpt2")
# Many files declare only one of the tokens with which their model ends a turn, and some mark the others
# as text. `</s>` is not here, because in some vocabularies it is text.
_STOP_TEXTS = frozenset(
    {
        "<end_of_turn>",
        "<|EOT|>",
        "<|end_of_text|>",
        "<|end_of_turn|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)


class Vocabulary(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    model: str
    pre: str = "default"
    tokens: Annotated[list[str], FailFast(), Field(min_length=1)]
    token_type: Annotated[list[Annotated[int, Field(ge=0, le=max(TokenType))]], FailFast()] = []
    scores: Annotated[list[float], FailFast()] = []
    merges: Annotated[list[str], FailFast()] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_ids: Annotated[list[int], FailFast()] = []
    unknown_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True

    @property
    def is_sentencepiece(self) -> bool:
        return self.model == "llama"

    @property
    def types(self) -> list[int]:
        declared = self.token_type or [TokenType.NORMAL] * len(self.tokens)
        return [
            TokenType.CONTROL if token in _STOP_TEXTS else kind
            for token, kind in zip(self.tokens, declared, strict=True)
        ]

    @property
    def stop_ids(self) -> frozenset[int]:
        declared = (self.eos_token_id, self.eot_token_id, self.eom_token_id, *self.eos_token_ids)
        known = (
            token_id
            for token_id, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if kind == TokenType.CONTROL and (token in _STOP_TEXTS or token == "</s>")
        )
        return frozenset(token_id for token_id in (*declared, *known) if token_id is not None)


def damaged(key: str, detail: str) -> LayerlineError:
    return LayerlineError("InvalidModel", f"the model's tokenizer is damaged: {_PREFIX}{key}: {detail}")


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    kind = keys.get("model")
    if isinstance(kind, str) and kind not in _KINDS:
        raise LayerlineError(
            "UnsupportedModel",
            f"tokenizer {kind!r:.80} is not supported, only 'llama' (SentencePiece) and 'gpt2' (byte-level)",
        )
    # Early SentencePiece files leave out the ids that nearly all of them share.
    defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} if kind == "llama" else {}
    try:
        vocabulary = Vocabulary.model_validate(defaults | keys)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise damaged(str(first["loc"][0]), first["msg"]) from None

    size = len(vocabulary.tokens)
    for key, values in (("token_type", vocabulary.token_type), ("scores", vocabulary.scores)):
        if values and len(values) != size:
            raise damaged(key, f"it has {len(values):,} entries for {size:,} tokens")
    named = [(key, value) for key, value in vocabulary if key.endswith("_token_id") and value is not None]
    for key, token in named + [("eos_token_ids", token) for token in vocabulary.eos_token_ids]:
        if not 0 <= token < size:
            raise damaged(key, f"there is no token {token} among {size:,}")
    return vocabulary
