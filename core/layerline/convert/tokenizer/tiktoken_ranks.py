"""Reads Kimi's tiktoken.model, which its repositories have in place of a tokenizer.json."""

import base64
from pathlib import Path

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.tokenizer.byte_level import show_bytes
from layerline.convert.tokenizer.pretokenizers import PRE_TOKENIZERS
from layerline.convert.tokenizer.tokenizer_config import TokenizerConfig
from layerline.convert.tokenizer.tokenizer_json import AddedToken, Model, Step, TokenizerFile

_LONGEST_TOKEN = 1024


def read_tiktoken(path: Path, settings: TokenizerConfig) -> TokenizerFile:
    """Returns the tokenizer.json that reads text as these ranks do under Kimi's pattern."""
    # The pattern is only in the repository's Python code, so the tokenizer is known by that code's class.
    if settings.tokenizer_class != "TikTokenTokenizer":
        raise unsupported(
            f"it has no tokenizer.json, and its tokenizer {settings.tokenizer_class!r:.60} is unknown"
        )
    try:
        lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
        ranks = {show_bytes(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
    except ValueError:
        raise invalid(f"{path.name} has a line that is not a token in base64 and its rank") from None
    if any(len(token) > _LONGEST_TOKEN or rank < 0 for token, rank in ranks.items()):
        raise invalid(f"{path.name} has a negative rank, or a token of over {_LONGEST_TOKEN} bytes")
    # tiktoken joins whichever two neighbours make the token of the lowest rank, and the leftmost on a tie.
    merges = tuple(
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in reversed(range(1, len(token)))
        if token[:cut] in ranks and token[cut:] in ranks
    )
    (pattern,) = PRE_TOKENIZERS["kimi-k2"].patterns
    steps = [
        Step(type="Split", pattern={"Regex": pattern}, behavior="Isolated"),
        Step(type="ByteLevel", use_regex=False),
    ]
    return TokenizerFile(
        model=Model(vocab=ranks, merges=merges, ignore_merges=True),
        added_tokens=tuple(
            AddedToken(id=token_id, content=token.content, special=token.special)
            for token_id, token in (settings.added_tokens_decoder or {}).items()
        ),
        pre_tokenizer=Step.model_validate({"type": "Sequence", "pretokenizers": steps}),
    )
