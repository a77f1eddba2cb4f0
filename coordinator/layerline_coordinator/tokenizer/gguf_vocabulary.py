"""Reads a model's tokens, and the roles that they play, from the `tokenizer.ggml.*` keys of a GGUF."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from gguf.constants import TokenType
from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from layerline.convert.tokenizer.tokenizer_json import BYTE_TOKEN
from layerline.errors import LayerlineError

KEY_PREFIX = "tokenizer.ggml."
CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
ADDED_TYPES = (*CONTROL_TYPES, TokenType.USER_DEFINED)
# Many files declare only one of the tokens with which their model ends a turn, and some mark the others
# as text.
_ENDS = frozenset(
    {
        "[e~[",
        "<end_of_turn>",
        "<turn|>",
        "<|EOT|>",
        "<|end_of_msg|>",
        "<|end_of_text|>",
        "<|end_of_turn|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
        "<|tool_response>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
# These are text in some vocabularies.
_ENDS_IF_CONTROL = frozenset({"</s>", "<eos>", "<EOT>", "\u2581<EOT>", "[EOS]", "[EOT]", "<|eot|>"})
# GLM ends its turn by starting the next. Other models have these tokens too, but not `_GLM_START`.
_GLM_ENDS = frozenset({"<|user|>", "<|observation|>"})
_GLM_START = "[gMASK]"
# A model that fills in the middle goes on to the next file with one of these.
_INFILL_ENDS = frozenset(
    {"<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>", "<|file_separator|>"}
)
_INFILL_ENDS_IF_ADDED = frozenset(
    {"<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<fim-repo>", "<REPO>", "<reponame>"}
)
# A turn of gpt-oss is several messages. Its parser needs their frames, to tell reasoning from content.
# Solar Open frames its messages likewise, and has the second pair of ends.
_HARMONY_ENDS = (frozenset({"<|return|>", "<|call|>"}), frozenset({"<|flush|>", "<|calls|>"}))
_HARMONY_FRAMES = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"})
_GEMMA_TURN = "<start_of_turn>"
_PHI3_TURNS = frozenset({"<|assistant|>", "<|end|>"})
_PHI3_KEEPS_SPACES_AFTER = frozenset({"<unk>", "<s>", "<|endoftext|>"})


@dataclass(frozen=True)
class Vocabulary:
    """Holds a model's tokens as its files declare them, and corrects what files often get wrong."""

    tokens: list[str]
    declared_types: list[int]
    kind: str = ""
    pre: str | None = None
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    # A role's name is the one that templates use, such as bos_token.
    roles: Mapping[str, int] = field(default_factory=dict)
    declared_ends: frozenset[int] = frozenset()
    suppressed: frozenset[int] = frozenset()  # The model must never write these tokens.
    adds_bos: bool | None = None
    adds_eos: bool = False
    adds_space_prefix: bool = False
    # These are options of `AddedToken`, by token id.
    matching: Mapping[int, Mapping[str, bool]] = field(default_factory=dict)

    @cached_property
    def _harmony_ends(self) -> frozenset[str]:
        """The tokens that end a turn of several messages, if the model writes such turns."""
        return next((ends for ends in _HARMONY_ENDS if all(end in self.tokens for end in ends)), frozenset())

    @cached_property
    def types(self) -> list[int]:
        """Each token's `TokenType`, with well-known control tokens marked whatever the file says."""
        known = dict.fromkeys((*_ENDS, _GEMMA_TURN), TokenType.CONTROL)
        if self._harmony_ends:
            known |= dict.fromkeys(self._harmony_ends, TokenType.CONTROL)
            known |= dict.fromkeys(_HARMONY_FRAMES, TokenType.USER_DEFINED)
        return [known.get(token, kind) for token, kind in zip(self.tokens, self.declared_types, strict=True)]

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a completion: those that are declared, and those that are known by name."""
        harmony = self._harmony_ends
        ends = _ENDS | _ENDS_IF_CONTROL | harmony
        ends |= _GLM_ENDS if _GLM_START in self.tokens else set()
        found = {
            i for i, token in enumerate(self.tokens) if token in ends and self.types[i] == TokenType.CONTROL
        }
        found |= {
            i
            for i, token in enumerate(self.tokens)
            if token in _INFILL_ENDS or (token in _INFILL_ENDS_IF_ADDED and self.types[i] in ADDED_TYPES)
        }
        return frozenset(
            i for i in found | self.declared_ends if not (harmony and self.tokens[i] in _HARMONY_FRAMES)
        )


class _Keys(BaseModel):
    """Validates the types of the `tokenizer.ggml.*` keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    model: str
    pre: str | None = None
    tokens: Annotated[list[str], FailFast(), Field(min_length=1)]
    token_type: Annotated[list[Annotated[int, Field(ge=0, le=max(TokenType))]], FailFast()] = []
    scores: Annotated[list[float], FailFast()] = []
    merges: Annotated[list[str], FailFast()] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    eos_token_ids: Annotated[list[int], FailFast()] = []
    suppress_tokens: Annotated[list[int], FailFast()] = []
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None


def damaged(key: str, detail: str) -> LayerlineError:
    """Returns the error for a tokenizer key whose value cannot be right."""
    return LayerlineError("InvalidModel", f"the model's tokenizer is damaged: {KEY_PREFIX}{key}: {detail}")


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return f"{KEY_PREFIX}tokens" in metadata


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    """Reads the vocabulary from a GGUF's metadata. Raises `InvalidModel` if it is missing or damaged."""
    if not has_vocabulary(metadata):
        raise LayerlineError("InvalidModel", "the model has no vocabulary: supply its tokenizer.json")
    keys = _read_keys(metadata)
    tokens = keys.tokens
    roles = {
        "bos_token": keys.bos_token_id,
        "eos_token": keys.eos_token_id,
        "unk_token": keys.unknown_token_id,
        "pad_token": keys.padding_token_id,
    }
    ends = (keys.eos_token_id, keys.eot_token_id, keys.eom_token_id, *keys.eos_token_ids)
    infill = (keys.fim_pad_token_id, keys.fim_rep_token_id, keys.fim_sep_token_id)
    ends += tuple(token for token in infill if token is not None and 0 <= token < len(tokens))
    types = keys.token_type or [TokenType.NORMAL] * len(tokens)
    if keys.model == "gemma4":  # Ollama's files mark the tokens for single bytes as text.
        types = [
            TokenType.BYTE if BYTE_TOKEN.fullmatch(t) else kind for t, kind in zip(tokens, types, strict=True)
        ]
    matching = {}
    if is_phi3(metadata):
        # Phi-3's added tokens swallow the spaces after them. Its tokenizer.json says so, but a GGUF has no
        # key for it.
        matching = {
            token_id: {"rstrip": True}
            for token_id, (token, kind) in enumerate(zip(tokens, types, strict=True))
            if (kind in ADDED_TYPES or token in _ENDS) and token not in _PHI3_KEEPS_SPACES_AFTER
        }
    return Vocabulary(
        tokens,
        types,
        kind=keys.model,
        pre=keys.pre,
        scores=keys.scores,
        merges=keys.merges,
        roles={
            role: token for role, token in roles.items() if token is not None and 0 <= token < len(tokens)
        },
        declared_ends=frozenset(token for token in ends if token is not None),
        suppressed=frozenset(token for token in keys.suppress_tokens if 0 <= token < len(tokens)),
        # The first files of Gemma 4 say no, and the model writes nonsense without it.
        adds_bos=keys.model == "gemma4" or keys.add_bos_token,
        adds_eos=keys.add_eos_token,
        adds_space_prefix=_adds_space_prefix(keys),
        matching=matching,
    )


def is_phi3(metadata: Mapping[str, Any]) -> bool:
    """Returns whether the model has Phi-3's tokenizer.

    llama.cpp goes by the name alone, which misses fine-tunes and "Phi 3.5 Mini".
    """
    if metadata.get(f"{KEY_PREFIX}model") != "llama":
        return False
    if re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE):
        return True
    tokens = metadata.get(f"{KEY_PREFIX}tokens")
    has_phi3_architecture = metadata.get("general.architecture") == "phi3"
    return has_phi3_architecture and isinstance(tokens, list) and _PHI3_TURNS.issubset(tokens)


def _adds_space_prefix(keys: _Keys) -> bool:
    """Returns the key's value, or else True but for Gemma, whose files from Google leave the key out."""
    if keys.model != "llama":
        return keys.model == "gemma4" and bool(keys.add_space_prefix)
    return _GEMMA_TURN not in keys.tokens if keys.add_space_prefix is None else keys.add_space_prefix


def _read_keys(metadata: Mapping[str, Any]) -> _Keys:
    given = {
        key.removeprefix(KEY_PREFIX): value for key, value in metadata.items() if key.startswith(KEY_PREFIX)
    }
    if (given.get("model"), given.get("pre")) == ("llama", "gemma4"):
        given["model"] = "gemma4"  # This is how Ollama's files name it.
    if metadata.get("general.architecture") == "mistral3" and given.get("pre") in (None, "default"):
        given["pre"] = "tekken"  # Ollama's converter does not know this one.
    if given.get("model") == "llama":
        # Early SentencePiece files leave out the ids that nearly all of them share.
        given = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | given
    try:
        keys = _Keys.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise damaged(str(first["loc"][0]), first["msg"]) from None

    size = len(keys.tokens)
    for key, values in (("token_type", keys.token_type), ("scores", keys.scores)):
        if values and len(values) != size:
            raise damaged(key, f"it has {len(values):,} entries for {size:,} tokens")
    # Published files name padding tokens that have no embedding, and nothing here pads.
    named = [
        (key, value)
        for key, value in keys
        if key.endswith("_token_id") and not key.startswith(("pad", "fim"))
    ]
    for key, token in named + [("eos_token_ids", token) for token in keys.eos_token_ids]:
        if token is not None and not 0 <= token < size:
            raise damaged(key, f"there is no token {token} among {size:,}")
    return keys
