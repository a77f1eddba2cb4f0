"""Lays out hashed n-gram embeddings from a GGUF's keys and tensors, under llama.cpp's names."""

from dataclasses import replace
from functools import cached_property

from layerline.models.gguf_header import TensorInfo
from layerline.models.layer_builder import HEAD_SIZE_MULTIPLE, LayerBuilder
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.ngram_embedding import DilatedConvolution, HashHead, NgramEmbedding, NgramHash
from layerline.models.recurrent_builder import MAX_CONV_WIDTH, MIN_CONV_WIDTH

TABLE = "per_layer_token_embd.weight"
MAX_NGRAM_TOKENS = 8
MAX_HEADS_PER_NGRAM = 64
_MAX_CHANNELS = 1 << 16
_MAX_MULTIPLIER = (1 << 64) - 1


class NgramEmbeddings:
    """A model's n-gram embeddings. The file lists all layers' constants in a row, and has one table."""

    def __init__(self, model: LayerBuilder, streams: int) -> None:
        self._model, self._streams = model, streams
        listed = model.value("ple.layers", [])
        self._layers = self._list(
            "ple.layers", len(listed) if isinstance(listed, list) else 1, 0, model.layers - 1
        )
        if self._layers != sorted(set(self._layers)):
            raise invalid(f"{model.name}.ple.layers is not in ascending order")

    def qwens(self, i: int) -> NgramEmbedding | None:
        """Returns a layer's block as Qwen has it, if the layer has one. The end of a text resets the hash."""
        if i not in self._layers:
            return None
        model, channels = self._model, self._streams * self._model.hidden
        if channels > _MAX_CHANNELS or channels % HEAD_SIZE_MULTIPLE:
            raise unsupported(
                f"the n-grams' convolution has {channels:,} channels, "
                f"not a multiple of {HEAD_SIZE_MULTIPLE} up to {_MAX_CHANNELS:,}"
            )
        model.value("ple.image_token_id")
        hashing = replace(self._hash(i, "ple.eos_token_id"), padding_resets=True)
        width = len(hashing.heads) * self._table.columns
        taps = model.count("ple.conv_kernel", least=MIN_CONV_WIDTH, most=MAX_CONV_WIDTH)
        return NgramEmbedding(
            hashing,
            self._table,
            self._scale(i),
            (
                model.unbiased(i, "ple_key", channels, width),
                model.unbiased(i, "ple_value", model.hidden, width),
            ),
            self._streams,
            (self._for_streams(i, "ple_norm_key"), self._for_streams(i, "ple_norm_query")),
            DilatedConvolution(
                self._for_streams(i, "ple_norm_conv"),
                model.squeezed(i, "ple_conv1d.weight", channels, taps),
                dilation=len(hashing.multipliers),
            ),
        )

    def engram(self, i: int) -> NgramEmbedding | None:
        """Returns a layer's block as DeepSeek has it, if the layer has one. Like tokens share an id."""
        if i not in self._layers:
            return None
        model = self._model
        hashing = replace(self._hash(i, "engram.pad_token_id"), token_map=self._token_map)
        shape = (self._streams + 1) * model.hidden, len(hashing.heads) * self._table.columns
        projection, weights = model.unbiased(i, "engram_kv", *shape), self._for_streams(i, "engram_gate")
        return NgramEmbedding(hashing, self._table, self._scale(i), (projection,), self._streams, (weights,))

    @cached_property
    def _token_map(self) -> tuple[int, ...]:
        return tuple(self._list("engram.token_map", self._model.vocabulary, 0, self._model.vocabulary - 1))

    @cached_property
    def _table(self) -> TensorInfo:
        model = self._model
        if TABLE not in model.tensors:
            raise invalid(f"tensor {TABLE} is missing")
        return model.tensor(TABLE, model.tensors[TABLE].rows, model.count("embedding_length_per_layer_input"))

    def _scale(self, i: int) -> TensorInfo | None:
        scale = self._model.scale_of(self._table)
        return scale and self._model.count_among(i, scale)

    def _hash(self, i: int, padding_key: str) -> NgramHash:
        model, count, index, rows = self._model, len(self._layers), self._layers.index(i), self._table.rows
        longest = model.count("ple.ngram_size", least=2, most=MAX_NGRAM_TOKENS)
        each = model.count("ple.heads_per_ngram", most=MAX_HEADS_PER_NGRAM)
        lengths = [length for length in range(2, longest + 1) for _ in range(each)]

        def own(key: str, length: int, least: int, most: int) -> list[int]:
            return self._list(f"ple.{key}", count * length, least, most)[index * length :][:length]

        firsts, sizes = (
            own("head_offsets", len(lengths), 0, rows),
            own("head_vocab_sizes", len(lengths), 1, rows),
        )
        hashing = NgramHash(
            tuple(own("layer_multipliers", longest, 0, _MAX_MULTIPLIER)),
            tuple(map(HashHead, lengths, firsts, sizes)),
            model.count(padding_key, least=0, most=model.vocabulary - 1),
        )
        if hashing.rows.stop > rows:
            raise invalid(f"tensor {TABLE} has {rows:,} rows, and layer {i} reads {hashing.rows.stop:,}")
        return hashing

    def _list(self, key: str, length: int, least: int, most: int) -> list[int]:
        listed = self._model.value(key, [])
        if not isinstance(listed, list) or len(listed) != length:
            raise invalid(f"{self._model.name}.{key} must be a list of {length:,} numbers")
        return self._model.counts(key, length, least=least, most=most) if listed else []

    def _for_streams(self, i: int, role: str) -> TensorInfo:
        """Returns a weight for each dimension of each stream, which a file has in rows or in one vector."""
        model = self._model
        stored = model.tensors.get(f"blk.{i}.{role}.weight")
        in_rows = stored and len(stored.shape) > 1
        shape = (self._streams, model.hidden) if in_rows else (self._streams * model.hidden,)
        return model.part(i, f"{role}.weight", *shape)
