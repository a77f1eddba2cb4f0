"""Turns the ranges that the user pinned into the pipeline's order and the layers that each shard may take."""

from collections.abc import Sequence
from itertools import groupby, pairwise, product

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate
from layerline.protocol.plan import LayerRange

_HINT = "a range includes its start and excludes its end"


def arrange(candidates: Sequence[Candidate], profile: ModelProfile) -> list[tuple[Candidate, range]]:
    """Returns the shards in the pipeline's order, each with the layers that it may take.

    An unpinned shard gets the first unpinned range after the pinned shard that is listed before it. Raises
    `InvalidLayers` if pins overlap, lie outside the model, part layers that share a cache, or leave layers to
    no shard.
    """
    layer_count = len(profile.layers)
    owners = {candidate.pin: candidate.display_name for candidate in reversed(candidates) if candidate.pin}
    pins = sorted(owners, key=lambda pin: (pin.start, pin.end))
    _check(pins, owners, layer_count)
    _check_cuts(pins, owners, profile)
    edges = [0, *(edge for pin in pins for edge in (pin.start, pin.end)), layer_count]
    gaps = [range(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]

    arranged = []
    position = 0
    for candidate in candidates:
        if candidate.pin:
            position = candidate.pin.end
            arranged.append((candidate, candidate.pin.indices))
        else:
            fallback = gaps[-1] if gaps else range(layer_count, layer_count)
            arranged.append((candidate, next((gap for gap in gaps if gap.start >= position), fallback)))

    for gap in gaps:
        if all(window != gap for _, window in arranged):
            neighbours = [owners[pin] for pin in pins if gap.start == pin.end or gap.stop == pin.start]
            raise LayerlineError(
                "InvalidLayers",
                f"no shard is given {_layers(gap.start, gap.stop)}, "
                f"next to {' and '.join(neighbours)} ({_HINT})",
            )
    return sorted(arranged, key=lambda entry: entry[1].start)


def _check(pins: Sequence[LayerRange], owners: dict[LayerRange, str], layer_count: int) -> None:
    for pin in pins:
        if not pin.start < pin.end <= layer_count:
            raise LayerlineError(
                "InvalidLayers",
                f"{owners[pin]} is pinned from {pin.start} to {pin.end}, "
                f"which is not a range of the model's {layer_count} layers ({_HINT})",
            )
    for before, after in pairwise(pins):
        if after.start < before.end:
            shared = _layers(after.start, min(before.end, after.end))
            raise LayerlineError(
                "InvalidLayers", f"{owners[before]} and {owners[after]} overlap on {shared} ({_HINT})"
            )


def _check_cuts(pins: Sequence[LayerRange], owners: dict[LayerRange, str], profile: ModelProfile) -> None:
    for pin, block in product(pins, profile.shared_blocks):
        if block.start < pin.start < block.stop or block.start < pin.end < block.stop:
            runs = (
                [cut for _, cut in run] for _, run in groupby(enumerate(profile.cuts), lambda n: n[1] - n[0])
            )
            allowed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
            raise LayerlineError(
                "InvalidLayers",
                f"{owners[pin]} is pinned from {pin.start} to {pin.end}, but "
                f"{_layers(block.start, block.stop)} share a KV cache and must be on one shard; "
                f"a range may start or end at {allowed} ({_HINT})",
            )


def _layers(start: int, end: int) -> str:
    return f"layer {start}" if end == start + 1 else f"layers {start}-{end - 1}"
