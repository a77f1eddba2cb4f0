"""Chooses attention's tiles from the layer and the kind of card.

The step has no say. A tile's shape sets the order of its sums, so decoding and prefill run the same variant.
Tensor cores get through a mostly empty tile faster than memory brings its keys and values. The sizes are the
largest that compile without spilling registers.
"""

from typing import NamedTuple

from layerline_shard.backends.cuda.launcher import Architecture, next_power_of_two
from layerline_shard.backends.interface import Attention
from layerline_shard.backends.kv_layout import LayerCache

_MIN_SIDE = 16  # the smallest side of a product on tensor cores
_MERGED_VALUES = 4  # for each thread and split
_WIDEST_ROW_BYTES = 1152  # that a program holds whole, which is DeepSeek's latent in float16
_SPARE_SHARED_BYTES = 8 << 10  # for page numbers, weights and changes of layout


class _Tile(NamedTuple):
    queries: int
    positions: int
    warps: int
    stages: int
    # If this is set, keys are too wide to hold whole, and each run reads the queries again in such pieces.
    key_step: int = 0


def tiling_for(
    card: Architecture, cache: LayerCache, attention: Attention, *, sparse: bool = False
) -> dict[str, int]:
    """Returns an attention kernel's tile sizes and compiler options."""
    kv, group = cache.shape, attention.heads // cache.shape.heads
    tile, value_width = (
        _tile_for(card, cache, sparse=sparse),
        next_power_of_two(kv.value_size),
    )
    # Each token of a sparse layer sees other rows, so a tile has only one token's queries.
    queries = min(tile.queries, max(_MIN_SIDE, next_power_of_two(group))) if sparse else tile.queries
    return {
        **_key_widths(kv.key_size, tile),
        "GROUP": group,
        "VALUE_SIZE": kv.value_size,
        "VALUE_WIDTH": value_width,
        "QUERIES": queries,
        "POSITIONS": tile.positions,
        "MERGED": min(queries, max(1, _MERGED_VALUES * card.warp_size * tile.warps // value_width)),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **(card.register_limit() if tile.warps == 4 else {}),
    }


def indexer_tiling(card: Architecture, keys: LayerCache, heads: int, budget: int) -> dict[str, int]:
    """Returns the indexer's tile sizes for a list of `budget` blocks that so many heads score."""
    tile, is_long = _tile_for(card, keys, sparse=True), budget > 512
    positions, warps = min(32, tile.positions), 8 if is_long else 4  # A shortlist is held in registers.
    if not card.has_tensor_cores:
        tile, warps = tile._replace(key_step=32), 8
    elif card.is_rdna:
        positions, warps = 32 if is_long and tile.queries >= _MIN_SIDE else 16, 2 * warps
    elif card.is_amd and is_long:
        positions = 16
    return {
        **_key_widths(keys.shape.key_size, tile),
        "HEADS": max(min(tile.queries, _MIN_SIDE), next_power_of_two(heads)),
        "POSITIONS": positions,
        "CAPACITY": 2 * max(next_power_of_two(budget), positions),
        "num_warps": warps,
        "num_stages": min(2, tile.stages),
        **card.register_limit(),
    }


def _tile_for(card: Architecture, cache: LayerCache, *, sparse: bool) -> _Tile:
    kv, kinds = cache.shape, {cache.key_type.name, cache.value_type.name}
    value_bytes = 4 if kinds & {"F32", "BF16"} else 2  # of an operand
    width = max(kv.key_size, kv.value_size)
    row_bytes, warps = width * value_bytes, 8 if width > 256 else 4
    gathered = sparse and not kv.latent  # Such keys are stored by column, but read from scattered slots.
    too_wide = row_bytes > _WIDEST_ROW_BYTES
    if not card.has_tensor_cores:
        return _Tile(16 if width <= 128 else 4, 16, warps, 1, key_step=64 if too_wide or sparse else 0)
    if card.warp_size == 64:
        return _Tile(64, 32, 4, 2) if row_bytes <= 256 else _Tile(16, 16, 4, 1)
    if card.is_amd:  # A thread has half the registers of the others', and holds twice as much of an operand.
        if value_bytes == 4:  # Its tensor cores take no float32.
            return _Tile(4, 16, warps, 1, key_step=64)
        if row_bytes <= 256 and not sparse:
            return _Tile(32, 16, 4, 1)
        return _Tile(16, 16, 16 if sparse and width > 256 else warps, 1, key_step=64)

    queries, warps = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16, 8 if width > 128 else 4
    if too_wide:
        return _Tile(16, 32, 8, 1) if card.name == "sm_90" else _Tile(8, 16, 8, 1, key_step=128)
    if gathered:
        return _Tile(16, 32, 4, 3) if width <= 128 else _Tile(16, 16, 8, 1)
    key_width = sum(_whole_key_widths(kv.key_size))
    position_bytes = value_bytes * (key_width + (0 if kv.latent else next_power_of_two(kv.value_size)))
    if not kinds <= {"F16", "F32"}:  # These pass through registers.
        return _Tile(queries, 32 if position_bytes <= _WIDEST_ROW_BYTES else 16, warps, 3)
    room = card.shared_bytes - _SPARE_SHARED_BYTES - queries * key_width * value_bytes
    most = 64 if queries == 64 and not card.name.startswith("sm_10") else 32
    # With five stages, two runs' keys and values are on their way, and two more runs' page numbers. Except on
    # Hopper, Triton would then read keys that are stored by column two bytes at a time.
    stages = 5 if card.name == "sm_90" or kv.latent else 2
    return _Tile(queries, most if 2 * most * position_bytes <= room else 16, warps, stages)


def _key_widths(size: int, tile: _Tile) -> dict[str, int]:
    width, rest = (tile.key_step, 0) if 0 < 2 * tile.key_step <= size else _whole_key_widths(size)
    return {"KEY_WIDTH": width, "KEY_REST": rest}


def _whole_key_widths(size: int) -> tuple[int, int]:
    width = 1 << size.bit_length() - 1
    return width, max(_MIN_SIDE, next_power_of_two(size - width)) if size > width else 0
