"""Estimates the speed that one client gets from a layout, by the weights that are read and multiplied."""

import math
from dataclasses import dataclass
from itertools import pairwise

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate
from layerline.planner.layer_split import Splitter
from layerline.planner.layout import Layout
from layerline.planner.step_sizes import step_seconds
from layerline.protocol.links import Link

_PROMPT_TOKENS = 4096


@dataclass(frozen=True)
class Speed:
    """One client's tokens a second, without speculation or attention's work, which grows with the context."""

    decode: float
    prefill: float
    prompt_tokens: int  # the length of the prompt that `prefill` is for
    token_bytes: int  # what one rank of each stage reads for a token, together


def expected_speed(profile: ModelProfile, layout: Layout) -> Speed:
    """Returns the speed of a layout whose tensor-parallel groups are still one placement each."""
    stages = [(placed.shard, placed.layers.indices) for placed in layout.placements if placed.layers]
    on_host = {placed.shard.names: placed.host_experts for placed in layout.placements}
    (trip,) = Splitter(profile, layout.sizing, stages, "latency", on_host).costs(
        tuple(layers for _, layers in stages)
    )

    prompt = min(_PROMPT_TOKENS, layout.sizing.context)
    steps = math.ceil(prompt / layout.sizing.step_tokens)
    tokens = prompt / steps
    times = [step_seconds(profile, shard, layers, on_host[shard.names], tokens) for shard, layers in stages]
    links = [_link(one, other) for (one, _), (other, _) in pairwise(stages)]
    times += [link.seconds_per_byte * tokens * profile.wire_bytes for link in links]
    # The first step passes through the whole pipeline, and the others follow at the slowest stage's pace.
    seconds = sum(times) + sum(link.delay_seconds for link in links) + (steps - 1) * max(times)
    read = sum(part.read_bytes for part in (*profile.layers, profile.head))
    return Speed(1e9 / trip, prompt / seconds, prompt, read)


def _link(one: Candidate, other: Candidate) -> Link:
    return one.links.get(other.name) or other.links.get(one.name) or Link()
