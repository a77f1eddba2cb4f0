"""Sizes the steps of a pipeline of GPUs. Any other pipeline keeps the default rows and tokens."""

from collections.abc import Callable, Collection
from dataclasses import replace

from layerline.models.profile import ModelProfile, PartProfile
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.layer_split import Splitter
from layerline.planner.memory_model import MemoryModel
from layerline.planner.split_search import Ranges
from layerline.protocol.plan import (
    DEFAULT_STEP_ROWS,
    DEFAULT_STEP_TOKENS,
    MAX_STEP_ACTIVATION_BYTES,
    MAX_STEP_ROWS,
    Sizing,
)

# A larger step than this gains too little to be worth any context, or a worse split.
AMPLE_STEP_TOKENS = 1024
# Larger steps may take this share of the memory that KV could have, or half of what one context leaves.
STEPS_SHARE_OF_KV = 1 / 8

_LARGER_TOKENS = (512, 1024, 2048, 4096)
_LARGER_ROWS = (MAX_STEP_ROWS, MAX_STEP_ROWS // 2)
# A request that arrives waits for the step that runs, so a step is longer than this only if that pays.
_SHORT_STEP_SECONDS = 0.25
_GOOD_SHARE_OF_BEST_RATE = 0.9
# The host copies a step's activations a dozen times between two stages, within what a GPU's process may take.
_MOST_WIRE_BYTES = 32 << 20
# A larger step may push further experts to the host, as long as that adds no more to a token's time.
_DECODE_TOLERANCE = 0.1
# A split may be this much worse by the objective if it leaves each card room for larger steps.
_SPLIT_TOLERANCE = 0.08
_ROOMS = (2, 1, 1 / 2, 1 / 4)  # These are tried in turn, as multiples of what all rows and ample tokens take.


def takes_larger_steps(splitter: Splitter, ranges: Ranges) -> bool:
    """Whether every stage of a split is a GPU that may be given more than the default rows and tokens."""
    return all(shard.large_steps for shard, _, _ in splitter.stages(ranges))


def with_default_steps(sizing: Sizing, limits: Limits) -> Sizing:
    """Returns the sizing with steps that any shard can take."""
    tokens = min(sizing.step_tokens, limits.step_tokens or DEFAULT_STEP_TOKENS)
    return sizing.model_copy(update={"step_rows": DEFAULT_STEP_ROWS, "step_tokens": tokens})


def step_token_choices(profile: ModelProfile, limits: Limits, stages: int) -> list[int]:
    """Returns the numbers of tokens that a step of so many GPUs could be given, the smallest first."""
    if limits.step_tokens:
        return [limits.step_tokens]
    most = (_MOST_WIRE_BYTES if stages > 1 else MAX_STEP_ACTIVATION_BYTES) // (profile.wire_bytes or 1)
    return [DEFAULT_STEP_TOKENS, *(count for count in _LARGER_TOKENS if count <= most)]


def with_room_for_steps(
    profile: ModelProfile,
    base: Splitter,
    ranges: Ranges,
    limits: Limits,
    resized: Callable[[Sizing], Splitter],
    choose: Callable[[Splitter], Ranges],
) -> Ranges:
    """Returns the split, or one nearly as good if it fills a card to the brim and that one does not.

    One full card would keep the whole pipeline at the default steps.
    """
    stages = base.stages(ranges)
    if not (base.shards[1:] and takes_larger_steps(base, ranges)):
        return ranges

    def is_nearly_as_good(other: Ranges) -> bool:
        costs = zip(base.costs(other), base.costs(ranges), strict=True)
        close = all(new <= (1 + _SPLIT_TOLERANCE) * old for new, old in costs)
        return close and takes_larger_steps(base, other)

    if any(base.host_experts(*stage) for stage in stages):
        # Rows stay at the default here, and a card makes room for tokens by giving up more experts.
        for tokens in reversed(step_token_choices(profile, limits, len(stages))[1:]):
            if (larger := resized(base.sizing.model_copy(update={"step_tokens": tokens}))).holds(ranges):
                break
            if larger.fits() and is_nearly_as_good(other := choose(larger)):
                return other
        return ranges
    steps = {"step_rows": MAX_STEP_ROWS, "step_tokens": max(AMPLE_STEP_TOKENS, base.sizing.step_tokens)}
    before, after = (
        MemoryModel(profile, sizing).workspace(len(profile.layers), "triton", 1)
        for sizing in (base.sizing, base.sizing.model_copy(update=steps))
    )
    for room in _ROOMS:
        taken = round(room * (after - before))
        smaller = [replace(s, capacity=(s.capacity - taken) * s.large_steps, host=None) for s in base.shards]
        roomy = Splitter(
            profile, base.sizing, list(zip(smaller, base.windows, strict=True)), limits.objective
        )
        if roomy.holds(ranges):
            break
        if roomy.fits() and is_nearly_as_good(other := choose(roomy)):
            return other
    return ranges


def with_larger_steps(
    profile: ModelProfile,
    base: Splitter,
    ranges: Ranges,
    limits: Limits,
    resized: Callable[[Sizing], Splitter],
) -> Splitter:
    """Returns a splitter like `base` with the steps that suit the split.

    The first doubling of the tokens comes first, being cheap, and then the rows. Those stay at the default
    with experts in host memory, where the CPU bounds a batch.
    """
    if not takes_larger_steps(base, ranges):
        return base
    stages = base.stages(ranges)

    def affordable(sizing: Sizing, **steps: int) -> Splitter | None:
        larger = resized(sizing.model_copy(update=steps))
        return larger if _is_affordable(base, larger, ranges) else None

    smallest, counts = base, step_token_choices(profile, limits, len(stages))
    if not any(base.host_experts(*stage) for stage in stages):
        tokens = counts[1] if counts[1:] else base.sizing.step_tokens
        for rows in _LARGER_ROWS:
            if rows <= base.sizing.step_tokens and affordable(
                base.sizing, step_rows=rows, step_tokens=tokens
            ):
                smallest = affordable(base.sizing, step_rows=rows) or base
                break
    larger = (affordable(smallest.sizing, step_tokens=count) for count in counts[1:])
    options = [smallest, *filter(None, larger)]

    def seconds(option: Splitter) -> float:
        tokens = option.sizing.step_tokens
        return max(
            step_seconds(profile, shard, range(start, end), option.host_experts(shard, start, end), tokens)
            for shard, start, end in stages
        )

    times = list(map(seconds, options))
    rates = [option.sizing.step_tokens / (time or 1) for option, time in zip(options, times, strict=True)]
    efficient = next(i for i, rate in enumerate(rates) if rate >= _GOOD_SHARE_OF_BEST_RATE * max(rates))
    return options[max([efficient, *(i for i, time in enumerate(times) if time <= _SHORT_STEP_SECONDS)])]


def step_seconds(
    profile: ModelProfile, shard: Candidate, layers: range, host_experts: Collection[int], tokens: float
) -> float:
    """Returns how long a stage takes for a step of a prompt, whose tokens skip the head."""
    exchange = shard.group_link.seconds(round(4 * profile.hidden * tokens))
    seconds = 2.0 * len(layers) * exchange
    for index in layers:
        layer = profile.layers[index]
        read = layer.read_bytes - layer.expert_share * layer.expert_bytes
        seconds += (
            read / shard.bytes_per_second + tokens * (layer.macs - layer.expert_macs) / shard.macs_per_second
        )
        experts = _expert_seconds(layer, tokens, shard.bytes_per_second, shard.macs_per_second)
        if (host := shard.host) and index in host_experts:
            # The card multiplies one piece of the experts while the next is copied.
            streamed = max(experts, layer.expert_bytes / host.streamed_bytes_per_second)
            experts = _expert_seconds(layer, tokens, host.bytes_per_second, host.macs_per_second)
            experts = min(experts, streamed) if layer.streamed else experts
        seconds += experts
    return seconds


def _expert_seconds(
    layer: PartProfile, tokens: float, bytes_per_second: float, macs_per_second: float
) -> float:
    # An expert is read once if any token picks it, and tokens are taken to pick at random.
    read = layer.expert_bytes * (1 - (1 - layer.expert_share) ** tokens)
    return float(read / bytes_per_second + tokens * layer.expert_macs / macs_per_second)


def _is_affordable(base: Splitter, larger: Splitter, ranges: Ranges) -> bool:
    """Whether larger steps leave the pools most of each card's memory, and decoding its speed."""
    stages = base.stages(ranges)
    hosting = any(base.host_experts(*stage) for stage in stages)
    for stage in stages:
        if larger.host_experts(*stage):
            if not hosting:
                return False
            continue
        before, after = (splitter.estimate(*stage) for splitter in (base, larger))
        spare = stage[0].capacity - before.total
        if after.total - before.total > min(spare, max(spare / 2, STEPS_SHARE_OF_KV * (spare + before.kv))):
            return False
    if not hosting:
        return True
    before_seconds, after_seconds = (sum(splitter.seconds(ranges)) for splitter in (base, larger))
    return larger.holds(ranges) and after_seconds <= (1 + _DECODE_TOLERANCE) * before_seconds
