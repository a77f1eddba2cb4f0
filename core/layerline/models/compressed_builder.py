"""Lays out DeepSeek V4's and V4.1's attention from a GGUF's keys and tensors, under llama.cpp's names."""

from dataclasses import replace

from layerline.models.compressed_attention import (
    Candidates,
    CompressedAttention,
    CompressedKv,
    Compressor,
    RowIndexer,
)
from layerline.models.features import KvShape
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, MAX_TOP_K, ratio_fault, read_indexer_sizes
from layerline.models.layer_builder import LayerBuilder
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.projection import Projection
from layerline.models.rope import Rope, read_base

INDEXED_RATIO = 4  # In V4, the layers with this ratio have an indexer, and their groups overlap.
# At most so many layers read one copy of shared rows. More would save KV, but must all be on one shard.
_MAX_READERS = 4


class CompressedAttentionBuilder:
    """Reads the settings that all layers' attention shares, and lays out what both versions have."""

    def __init__(self, model: LayerBuilder, *, normed_queries: bool) -> None:
        self._model, self._normed_queries = model, normed_queries
        self.size = model.kv.key_size
        if model.kv != KvShape(1, self.size, self.size):
            raise unsupported(f"{model.name} must have one key head, and values as long as its keys")
        self._window = model.count("attention.sliding_window")
        self._query_rank = model.count("attention.q_lora_rank")
        self._groups = model.count("attention.output_group_count", most=model.heads)
        self._group_rank = model.head_size("attention.output_lora_rank")
        if model.heads % self._groups:
            raise invalid(f"{model.heads} heads cannot be in {self._groups} equal groups")
        self.ratios = _read_ratios(model)
        self.indexer_sizes = read_indexer_sizes(model)
        self._window_rope, self._compressed_rope = self._read_ropes()

    def of(self, i: int, compressed: CompressedKv | None) -> CompressedAttention:
        model, rank = self._model, self._query_rank
        return CompressedAttention(
            norm=model.norm(i, "attn_norm"),
            query=model.unbiased(i, "attn_q_a", rank, model.hidden),
            query_norm=model.norm(i, "attn_q_a_norm", rank),
            query_up=model.unbiased(i, "attn_q_b", model.heads * self.size, rank),
            kv=model.unbiased(i, "attn_kv", self.size, model.hidden),
            kv_norm=model.norm(i, "attn_kv_a_norm", self.size),
            sinks=model.part(i, "attn_sinks.weight", model.heads),
            groups=self._group_stack(i),
            output=model.unbiased(i, "attn_output_b", model.hidden, self._groups * self._group_rank),
            rope=self._compressed_rope if compressed else self._window_rope,
            window=self._window,
            normed_queries=self._normed_queries,
            compressed=compressed,
        )

    def compressor(
        self, i: int, role: str, size: int, *, biased: bool = False, overlap: bool = False
    ) -> Compressor:
        model, ratio, width = self._model, self.ratios[i], size * (1 + overlap)
        return Compressor(
            values=model.unbiased(i, f"{role}_kv", width, model.hidden),
            norm=model.norm(i, f"{role}_norm", size),
            ratio=ratio,
            gate=model.unbiased(i, f"{role}_gate", width, model.hidden) if ratio > 1 else None,
            bias=model.part(i, f"{role}_ape.weight", ratio, width) if biased else None,
            overlap=overlap,
        )

    def indexer(self, i: int) -> RowIndexer:
        """Returns an indexer that has yet to be told where its keys come from."""
        model, (heads, size, _) = self._model, self.indexer_sizes
        return RowIndexer(
            query=model.unbiased(i, "indexer.attn_q_b", heads * size, self._query_rank),
            weights=model.unbiased(i, "indexer.proj", heads, model.hidden),
        )

    def own_rows(self, i: int) -> CompressedKv | None:
        """Returns the rows of a layer of V4, which shares none."""
        if not (ratio := self.ratios[i]):
            return None
        if ratio == 1:
            raise invalid(f"layer {i} cannot have a compression ratio of 1")
        indexed, (_, size, top_k) = ratio == INDEXED_RATIO, self.indexer_sizes
        rows = CompressedKv(
            ratio, self.compressor(i, "attn_compressor", self.size, biased=True, overlap=indexed)
        )
        if not indexed:
            return rows
        keys = self.compressor(i, "indexer_compressor", size, biased=True, overlap=True)
        return replace(rows, budget=top_k, indexer=replace(self.indexer(i), compressor=keys))

    def _read_ropes(self) -> tuple[Rope, Rope]:
        """Returns RoPE for the layers with only a window, and for the others, which alone are scaled."""
        model = self._model
        for key in ("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"):
            model.one_of(key, 1.0)
        rope = model.rope(halves=False)
        if rope.width > self.indexer_sizes.size:
            raise invalid(f"an indexer's key is shorter than the {rope.width} dimensions that rotate")
        base = read_base(model, "attention.compress_rope_freq_base", 160_000.0)
        return Rope(rope.width, rope.base, halves=False), replace(rope, base=base, magnitude=1.0)

    def _group_stack(self, i: int) -> Projection:
        """Returns the groups' matrices, which the converter writes as one."""
        model, name = self._model, "attn_output_a.weight"
        shape = self._groups, self._group_rank, model.heads // self._groups * self.size
        stored = model.tensors.get(f"blk.{i}.{name}")
        stored_shape = (
            shape if stored and len(stored.shape) == len(shape) else (shape[0] * shape[1], shape[2])
        )
        return Projection(replace(model.part(i, name, *stored_shape), shape=shape))


class SharedRows:
    """V4.1's rows. A layer sees those of the latest KV source that the latest index source has picked.

    New rows and keys travel in the carried columns. Each index source keeps its own copy of both, and every
    few layers another keeps the rows, so that no long run of layers is tied to one shard.
    """

    def __init__(self, model: LayerBuilder, attention: CompressedAttentionBuilder) -> None:
        self._model, self._attention = model, attention
        self._kv_sources = self._read_layers("attention.kv_source_layers")
        self._index_sources = self._read_layers("attention.indexer.source_layers")
        _, size, top_k = attention.indexer_sizes
        self._rows, self._keys, self._selection = map(model.carry, (attention.size, size, top_k))
        self._candidate_source, self._candidates = self._read_candidates()
        self._holders = self._find_holders()

    def of(self, i: int) -> CompressedKv | None:
        attention = self._attention
        if not attention.ratios[i]:
            return None
        makes = i in self._kv_sources
        return CompressedKv(
            attention.ratios[i],
            compressor=attention.compressor(i, "attn_compressor", attention.size) if makes else None,
            source=None if self._holders[i] == i else self._holders[i],
            shared_rows=self._rows,
            budget=self._selection.width,
            indexer=self._indexer(i) if i in self._index_sources else None,
            shared_selection=self._selection,
        )

    def _indexer(self, i: int) -> RowIndexer:
        model, size = self._model, self._keys.width
        indexer = replace(self._attention.indexer(i), shared=self._keys)
        if i in self._kv_sources:
            key = model.unbiased(i, "indexer.attn_k", size, self._rows.width)
            indexer = replace(indexer, key=key, key_norm=model.norm(i, "indexer.k_norm", size))
        if not (candidates := self._candidates) or i < self._candidate_source:
            return indexer
        if i > self._candidate_source:
            return replace(indexer, within=candidates)
        # With more candidate blocks than rows to pick, the best rows are all in them, which spares scoring
        # the whole context twice.
        covers = candidates.blocks.width > self._selection.width
        return replace(indexer, proposes=candidates, within=candidates if covers else None)

    def _read_layers(self, key: str) -> set[int]:
        model = self._model
        listed = model.value(key)
        if not isinstance(listed, list):
            raise invalid(f"{model.name}.{key} must list layers, not {listed!r:.60}")
        layers = set(model.counts(key, len(listed), least=0, most=model.layers - 1))
        if plain := [i for i in layers if not self._attention.ratios[i]]:
            raise invalid(f"{model.name}.{key} has layer {min(plain)}, whose compression ratio is 0")
        return layers

    def _read_candidates(self) -> tuple[int, Candidates | None]:
        model, ratios, prefix = self._model, self._attention.ratios, "attention.indexer.candidate_"
        source = model.count(f"{prefix}source_layer", -1, least=-1, most=model.layers - 1)
        if source < 0:
            model.ignore_keys(prefix)
            return source, None
        count = model.count(f"{prefix}top_k_blocks", most=MAX_TOP_K)
        block = model.count(f"{prefix}block_size", most=MAX_BLOCK_TOKENS)
        users = {i for i in self._index_sources if i >= source}
        if source not in users or any(ratios[i] != ratios[source] for i in users):
            raise invalid(
                f"layer {source} picks candidate blocks, so it needs an indexer and later indexers' ratio"
            )
        if (count - 1) * block + 1 < self._selection.width:  # The newest block may have only one row.
            raise unsupported(f"{count} candidate blocks of {block} may have too few rows to pick from")
        return source, Candidates(model.carry(count), block)

    def _find_holders(self) -> dict[int, int]:
        """Returns, for each layer with compressed rows, the one whose cache it reads."""
        ratios, maker = self._attention.ratios, None
        runs: list[list[int]] = []
        for i in filter(ratios.__getitem__, range(self._model.layers)):
            maker = i if i in self._kv_sources else maker
            if maker is None or maker not in self._index_sources or ratios[maker] != ratios[i]:
                raise invalid(
                    f"layer {i} follows no layer that makes and indexes rows of its ratio, {ratios[i]}"
                )
            if i in self._index_sources or runs[-1][-1] < i - 1:
                runs.append([])
            runs[-1].append(i)
        holders: dict[int, int] = {}
        for run in runs:
            copies = -(-len(run) // _MAX_READERS)
            readers = -(-len(run) // copies)
            holders |= {i: run[place - place % readers] for place, i in enumerate(run)}
        return holders


def _read_ratios(model: LayerBuilder) -> list[int]:
    """Returns each layer's compression ratio. The list may go on past the layers, for those that draft."""
    key = "attention.compress_ratios"
    listed = model.value(key)
    if not isinstance(listed, list) or len(listed) < model.count("block_count"):
        raise invalid(f"{model.name}.{key} must have a ratio for each layer")
    ratios = model.counts(key, len(listed), least=0, most=MAX_BLOCK_TOKENS)
    for ratio in filter(None, ratios):
        if fault := ratio_fault(ratio):
            raise unsupported(fault)
    return ratios
