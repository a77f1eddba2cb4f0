"""Reads the tokenizer config and the chat template that the user supplies in place of the GGUF's."""

import re
from collections.abc import Mapping
from dataclasses import replace

from gguf.constants import TokenType
from pydantic import ValidationError

from layerline.convert.tokenizer.tokenizer_config import TokenizerConfig
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.bpe_models import spell_pieces
from layerline_coordinator.tokenizer.gguf_vocabulary import Vocabulary

# Its keys are any of "tokenizer", "tokenizer_config" and "chat_template".
SuppliedFiles = Mapping[str, bytes]
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def unusable(kind: str, detail: str) -> LayerlineError:
    """Returns the error for a supplied file of that kind."""
    return LayerlineError("InvalidModel", f"the supplied {kind.replace('_', ' ')} cannot be used: {detail}")


def text_of(supplied: SuppliedFiles, kind: str) -> str:
    try:
        return supplied[kind].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise unusable(kind, f"it is not UTF-8 text (see byte {error.start:,})") from None


def _config_in(supplied: SuppliedFiles, kind: str) -> TokenizerConfig:
    try:
        return TokenizerConfig.model_validate_json(text_of(supplied, kind))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise unusable(kind, ": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None


def supplied_config(supplied: SuppliedFiles) -> TokenizerConfig:
    """Returns the supplied tokenizer_config.json, or an empty config if there is none."""
    if "tokenizer_config" not in supplied:
        return TokenizerConfig()
    config = _config_in(supplied, "tokenizer_config")
    if not config.model_fields_set:
        raise unusable("tokenizer_config", f"it has none of {', '.join(TokenizerConfig.model_fields)}")
    return config


def supplied_templates(supplied: SuppliedFiles) -> dict[str, str]:
    """Returns the supplied chat templates by name, or none if the GGUF's own are to be used."""
    if "chat_template" in supplied:
        source = text_of(supplied, "chat_template")
        if not _JSON_OBJECT.match(source):
            return {"default": source}
        config = _config_in(supplied, "chat_template")  # Some repositories publish a chat_template.json.
    else:
        config = supplied_config(supplied)
        if not config.chat_template:
            return {}
    templates = config.templates()
    if "default" not in templates:
        raise unusable("chat_template", "its JSON has no chat_template named 'default'")
    return templates


def configured(vocabulary: Vocabulary, config: TokenizerConfig) -> Vocabulary:
    """Returns the vocabulary with a tokenizer config applied.

    What the config does not mention stays as it was, and every end token that was declared still ends a
    completion.
    """
    tokens, types, matching = vocabulary.tokens, list(vocabulary.declared_types), dict(vocabulary.matching)
    for token_id, added in (config.added_tokens_decoder or {}).items():
        if token_id >= len(tokens):  # It was added for training, and never given an embedding.
            continue
        if spell_pieces(added.content) != spell_pieces(tokens[token_id]):
            raise unusable(
                "tokenizer_config",
                f"its token {token_id} is {added.content!r:.60} and the model's is {tokens[token_id]!r:.60}; "
                "if the token was renamed, supply tokenizer.json too",
            )
        types[token_id] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        matching[token_id] = {**matching.get(token_id, {}), "lstrip": added.lstrip, "rstrip": added.rstrip}

    roles, ends = dict(vocabulary.roles), vocabulary.declared_ends
    for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
        text = getattr(config, role)
        if text and text in tokens:
            roles[role] = tokens.index(text)
            if role in ("bos_token", "eos_token"):
                types[roles[role]] = TokenType.CONTROL
            if role == "eos_token":
                ends |= {roles[role]}
        elif text and role != "pad_token":
            raise unusable("tokenizer_config", f"its {role}, {text!r:.60}, is not one of the model's tokens")
        elif role == "bos_token" and role in config.model_fields_set:
            roles.pop(role, None)
    if config.add_bos_token and "bos_token" not in roles:
        raise unusable("tokenizer_config", "it sets add_bos_token, and no file names a bos_token")

    configures_prefix = vocabulary.kind == "llama" and config.add_prefix_space is not None
    return replace(
        vocabulary,
        declared_types=types,
        roles=roles,
        declared_ends=ends,
        matching=matching,
        adds_bos=vocabulary.adds_bos if config.add_bos_token is None else config.add_bos_token,
        adds_eos=vocabulary.adds_eos if config.add_eos_token is None else config.add_eos_token,
        adds_space_prefix=bool(config.add_prefix_space)
        if configures_prefix
        else vocabulary.adds_space_prefix,
    )
