"""What the families with hashed n-gram embeddings share: their keys, and a table that is made of parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

from gguf import GGUFValueType, GGUFWriter
from pydantic import Field

from layerline.convert.quantization import Weight
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.ngram_builder import MAX_HEADS_PER_NGRAM, MAX_NGRAM_TOKENS, TABLE

NgramSize = Annotated[int, Field(ge=2, le=MAX_NGRAM_TOKENS)]
HeadsPerNgram = Annotated[int, Field(gt=0, le=MAX_HEADS_PER_NGRAM)]


@dataclass(frozen=True)
class HashConstants:
    """The constants of all layers' hashes, one layer after another."""

    layer_multipliers: Sequence[int]
    head_offsets: Sequence[int]
    head_vocab_sizes: Sequence[int]


def add_ngram_settings(
    writer: GGUFWriter, layers: list[int], size: int, heads: int, columns: int, constants: HashConstants
) -> None:
    """Writes the keys for n-grams of up to `size` tokens, with so many `heads` for each length."""
    writer.add_array(f"{writer.arch}.ple.layers", layers)
    writer.add_uint32(f"{writer.arch}.ple.ngram_size", size)
    writer.add_uint32(f"{writer.arch}.ple.heads_per_ngram", heads)
    writer.add_embedding_length_per_layer_input(columns)
    for key, values in vars(constants).items():
        writer.add_key_value(
            f"{writer.arch}.ple.{key}", list(values), GGUFValueType.ARRAY, GGUFValueType.UINT64
        )


def add_table(mapping: WeightMapper, parts: Sequence[StoredTensor]) -> None:
    """Adds the table, whose rows are those of `parts` in turn. No layer may be entered."""
    shape, size = (sum(part.shape[0] for part in parts), parts[0].shape[1]), sum(part.size for part in parts)
    mapping.add(
        Weight(
            TABLE, shape, lambda: chain.from_iterable(part.slices() for part in parts), parts[0].name, size
        )
    )
