"""Works out the constants of DeepSeek's n-gram hash, which its checkpoints do not store."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from layerline.convert.families.ngram_tables import HashConstants
from layerline.convert.json_files import invalid

_SEED_PER_LAYER = 10007
_REPLACEMENT_CHARACTER = "\ufffd"


def hash_constants(layers: list[int], size: int, heads: int, least_rows: int, ids: int) -> HashConstants:
    """Gives each head the next prime number of rows, and each layer odd multipliers from its own seed.

    No product of a multiplier and one of the `ids` exceeds 63 bits.
    """
    sizes = list(islice(_primes_from(least_rows), len(layers) * (size - 1) * heads))
    bound = max(1, ((1 << 63) - 1) // ids // 2)
    halves = (np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=size) for layer in layers)
    return HashConstants(
        [2 * int(half) + 1 for own in halves for half in own], [0, *accumulate(sizes[:-1])], sizes
    )


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(max(2, least)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def token_map(folder: Path) -> list[int]:
    """Numbers the tokens so that those which differ only in case, accents or spaces share a number."""
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise invalid(f"tokenizer.json cannot be read: {error!s:.100}") from None
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    folding = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")])
    stripping = normalizers.Strip()

    def plain_form(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if _REPLACEMENT_CHARACTER in text:  # It is only a part of a character.
            return str(tokenizer.id_to_token(token))
        folded = folding.normalize_str(text)
        return " " if folded == " " else stripping.normalize_str(folded) or text

    numbers: dict[str, int] = {}
    return [
        numbers.setdefault(plain_form(token), len(numbers)) for token in range(tokenizer.get_vocab_size())
    ]
