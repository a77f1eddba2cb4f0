"""Turns a model's tokenizer files into GGUF metadata."""

from pathlib import Path

from gguf import GGUFWriter, TokenType

from layerline.convert.families.base import FamilyConfig
from layerline.convert.json_files import invalid, read_json, read_optional_json
from layerline.convert.tokenizer.tiktoken_ranks import read_tiktoken
from layerline.convert.tokenizer.tokenizer_config import TokenizerConfig
from layerline.convert.tokenizer.tokenizer_json import BYTE_TOKEN, SPACE_MARK, TokenizerFile
from layerline.record import Record

_GEMMA4_TURN = "<|turn>"


class _GenerationConfig(Record):
    """The tokens that generation_config.json says end a completion, or must never be written."""

    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None


def add_vocabulary(writer: GGUFWriter, folder: Path, config: FamilyConfig) -> None:
    """Writes the tokens, the merges or scores, the special tokens and the chat templates."""
    settings = read_optional_json(folder / "tokenizer_config.json", TokenizerConfig)
    if (ranks := folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
        tokenizer = read_tiktoken(ranks, settings)
    else:
        tokenizer = read_json(folder / "tokenizer.json", TokenizerFile)
    generation = read_optional_json(folder / "generation_config.json", _GenerationConfig)
    ids = tokenizer.token_ids()
    tokens, types = _token_table(tokenizer, ids, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if tokenizer.model.byte_fallback and _GEMMA4_TURN in ids:
        writer.add_tokenizer_model("gemma4")
        writer.add_add_space_prefix(tokenizer.adds_space_prefix())
        writer.add_token_merges([" ".join(merge) for merge in tokenizer.merges()])
    elif tokenizer.model.byte_fallback:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(tokenizer.adds_space_prefix())
        writer.add_token_scores(_scores(tokens, tokenizer.merges()))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(tokenizer.pre_tokenizer_name())
        writer.add_token_merges([" ".join(merge) for merge in tokenizer.merges()])

    def known(*candidates: str | int | list[int] | None) -> list[int]:
        """Returns the valid ids among the files' several ways to name tokens. Some use -1 for none."""
        found = [ids.get(item) if isinstance(item, str) else item for item in candidates]
        flat = [token for item in found for token in (item if isinstance(item, list) else [item])]
        return [token for token in flat if token is not None and 0 <= token < len(tokens)]

    if unknown := known(tokenizer.model.unk_token):
        writer.add_unk_token_id(unknown[0])
    if starts := known(settings.bos_token, config.bos_token_id):
        writer.add_bos_token_id(starts[0])
    if ends := known(settings.eos_token, config.eos_token_id, generation.eos_token_id):
        writer.add_eos_token_id(ends[0])
    if len(set(ends)) > 1:
        # Publishers list the end of a turn last. The list is for the ends that have no key of their own.
        writer.add_eot_token_id(ends[-1])
        writer.add_array("tokenizer.ggml.eos_token_ids", sorted(set(ends)))
    if _GEMMA4_TURN in ids and (suppressed := known(generation.suppress_tokens)):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)
    add_bos = tokenizer.adds_token_at(0) if settings.add_bos_token is None else settings.add_bos_token
    add_eos = tokenizer.adds_token_at(-1) if settings.add_eos_token is None else settings.add_eos_token
    writer.add_add_bos_token(add_bos and bool(starts))
    writer.add_add_eos_token(add_eos and bool(ends))
    templates = _chat_templates(folder, settings)
    writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])


def _token_table(tokenizer: TokenizerFile, ids: dict[str, int], size: int) -> tuple[list[str], list[int]]:
    """Returns `size` tokens and their types.

    The embedding often has more rows than there are tokens, and a GGUF needs a token for each row.
    """
    added = {token.id: token for token in tokenizer.added_tokens}
    tokens = [f"[PAD{token_id}]" for token_id in range(size)]
    types: list[int] = [TokenType.UNUSED] * size
    for text, token_id in ids.items():
        if token_id >= size:
            # This is often a padding token that was added for training and never given a row.
            if token_id in added:
                continue
            raise invalid(f"tokenizer.json has token {token_id}, and config.json a vocab_size of {size}")
        tokens[token_id] = text
        if tokenizer.model.byte_fallback and text == tokenizer.model.unk_token:
            types[token_id] = TokenType.UNKNOWN
        elif tokenizer.model.byte_fallback and BYTE_TOKEN.fullmatch(text):
            types[token_id] = TokenType.BYTE
        elif token_id in added and added[token_id].special:
            types[token_id] = TokenType.CONTROL
        # Gemma lists runs of space marks as added, but merges make them, and they spell spaces.
        elif token_id in added and (text.strip(SPACE_MARK) or not tokenizer.model.byte_fallback):
            types[token_id] = TokenType.USER_DEFINED
        else:
            types[token_id] = TokenType.NORMAL
    return tokens, types


def _scores(tokens: list[str], merges: list[tuple[str, str]]) -> list[float]:
    """Scores each token by its first merge, since SentencePiece makes the best-scored token first."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [float(-ranks.get(token, len(ranks))) for token in tokens]


def _chat_templates(folder: Path, settings: TokenizerConfig) -> dict[str, str]:
    """Returns the chat templates by name.

    chat_template.jinja overrides the tokenizer's config. Multimodal repositories have chat_template.json.
    """
    templates = settings.templates()
    templates = templates or read_optional_json(folder / "chat_template.json", TokenizerConfig).templates()
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            templates["default"] = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise invalid(f"{path.name} is not UTF-8") from None
    return templates
