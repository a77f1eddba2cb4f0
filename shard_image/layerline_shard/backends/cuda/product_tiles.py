"""Chooses how a product is shared out among programs. Only the size of a part bears on its bits."""

from collections.abc import Sequence
from typing import NamedTuple

from layerline_shard.backends.cuda.kernels import matmul
from layerline_shard.backends.cuda.launcher import Architecture, Launcher, ceil_div
from layerline_shard.backends.cuda.weight_layouts import LAYOUTS, Layout

BLOCK_COLUMNS = 256
_BUSY_WARPS = 6  # for each multiprocessor
_MAX_DECODE_ROWS = 256


class Tile(NamedTuple):
    """The shape of one program's work."""

    slots: int
    rows: int
    warps: int
    stages: int  # of the pipeline of loads, which has one buffer fewer
    # No decode step uses such a tile, which may spill a few registers and cannot share out parts.
    for_prefill: bool = False


def register_limit(card: Architecture) -> dict[str, int]:
    """Returns the limit under which the products do not spill."""
    return card.register_limit(248 if card.name.startswith("sm_12") else 255)


def tiles_for(card: Architecture, layouts: Sequence[Layout]) -> tuple[Tile, ...]:
    """Returns the tiles that are compiled for a launch with these layouts, the narrowest first."""
    roomy = card.shared_bytes > 128 << 10
    if not card.has_tensor_cores:
        return (Tile(8, 64, 4, 1),)
    if card.is_rdna:  # These are the tiles that do not spill.
        if any(layout.step_groups == 8 for layout in layouts):
            return (Tile(16 if LAYOUTS["TQ2_0"] in layouts else 32, 128, 8, 1),)
        narrow = Tile(16, 128, 8, 1)
        return (narrow,) if layouts[0].element else (narrow, Tile(32, 128, 8, 1, for_prefill=True))
    if card.is_amd:
        return (Tile(32, 128, 4, 1),) if layouts[0].element else (Tile(16, 64, 2, 1), Tile(32, 128, 4, 1))
    if layouts[0].element:  # Their dots sum floats, in an order that only one variant can promise.
        return (Tile(32, 256, 8, 4 if roomy else 3),)
    if any(layout.stored_words for layout in layouts):  # Unpacking these leaves registers for fewer rows.
        spilling = {"IQ2_XXS", "IQ1_M", "TQ1_0"} if card.name.startswith("sm_12") else {"IQ2_XXS"}
        slots = 16 if any(layout.stored_as in spilling for layout in layouts) else 32
        return Tile(8, 64, 4, 3), Tile(slots, 128, 8, 3)
    # A small card holds one middle tile, so that has more warps, unless those would not unpack in registers.
    warps = 4 if roomy or any(layout.high_bits for layout in layouts) else 8
    stages = 2 if card.name in ("sm_86", "sm_89") and len(set(layouts)) > 1 else 3  # Three would spill.
    tiles = (
        Tile(8, 64, 2, 4 if roomy else 3),
        Tile(32, 128, warps, stages),
    )
    if any(layout.has_two_terms for layout in layouts):  # A wider tile would not be faster.
        return tiles
    return *tiles, Tile(64, 128, 4, 3 if roomy else 2, for_prefill=True)


def choose_tile(launch: Launcher, layouts: Sequence[Layout], tokens: int, slots: int, results: int) -> Tile:
    """Returns the tile for a product with so many `results`, in which a matrix usually has `slots`."""
    tiles = tiles_for(launch.architecture, layouts)
    narrow, wide = tiles[0], tiles[-1]
    if slots <= 2 * narrow.slots:
        return narrow
    if wide.for_prefill:
        is_busy = keeps_busy(launch, wide, results // (wide.slots * wide.rows))
        return wide if tokens > _MAX_DECODE_ROWS and slots > wide.slots and is_busy else tiles[-2]
    return wide


def keeps_busy(launch: Launcher, tile: Tile, programs: int) -> bool:
    """Whether so many programs occupy the card. If not, each part of the columns gets its own."""
    return programs * tile.warps >= _BUSY_WARPS * launch.processors


def part_blocks(layout: Layout, columns: int) -> int:
    """Returns how many blocks of columns are summed as one part. Routers are floats, and have few rows."""
    return max(1 if layout.element else 4, ceil_div(columns, matmul.MAX_PARTS.value * BLOCK_COLUMNS))


def dialect(card: Architecture, compiled: bool) -> str:
    """Returns how the kernels spell their arithmetic on this card, or under the interpreter."""
    if not card.has_tensor_cores:
        return "no_int8"
    return "ptx" if compiled and not card.is_amd else "portable"
