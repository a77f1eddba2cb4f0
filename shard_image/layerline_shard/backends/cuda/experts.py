"""Launches the kernels that choose experts, group their tokens and sum their outputs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from layerline.models.features import ExpertRouting
from layerline_shard.backends.cuda.kernels import moe
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two

_VALUES = 1024  # how many values one program handles at a time


@dataclass(frozen=True)
class ExpertChoice:
    """Says which matrix of a stack each slot, or row of a product's result, uses."""

    launch: Launcher
    chosen: Tensor  # int32, as [token, slot]
    experts: int
    _tiles: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """Returns each tile's expert and its `size` slots, for as many tiles as any choice could need."""
        if size not in self._tiles:
            launch, slots = self.launch, self.chosen.numel()
            count = (slots + min(slots, self.experts) * (size - 1)) // size
            lists = launch.empty(count, dtype=torch.int32), launch.empty(count, size, dtype=torch.int32)
            arguments = self.chosen, slots, size, count, launch.counters, *lists
            launch(moe.list_tiles, (self.experts,), *arguments, VALUES=_VALUES)
            self._tiles[size] = lists
        return self._tiles[size]


def route(
    launch: Launcher, logits: Tensor, routing: ExpertRouting, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    chosen = launch.empty(len(logits), routing.used, dtype=torch.int32)
    weights = launch.empty(len(logits), routing.used)
    launch(
        moe.route,
        (len(logits),),
        logits,
        logits.stride(0),
        *launch.optional(bias),
        routing.experts,
        routing.used,
        int(routing.scoring),
        int(routing.normalize),
        float(routing.scale),
        routing.groups,
        routing.groups_used,
        routing.group_best,
        chosen,
        weights,
        EXPERTS=next_power_of_two(max(routing.experts, 32)),
        num_warps=1,
    )
    return chosen, weights


def route_by_token(
    launch: Launcher, logits: Tensor, routing: ExpertRouting, table: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    chosen = launch.empty(len(logits), routing.used, dtype=torch.int32)
    weights = launch.empty(len(logits), routing.used)
    settings = (
        routing.experts,
        routing.used,
        int(routing.scoring),
        int(routing.normalize),
        float(routing.scale),
    )
    arguments = logits, logits.stride(0), tokens, table, len(table), *settings, chosen, weights
    experts = next_power_of_two(max(routing.experts, 32))
    launch(moe.route_by_token, (len(logits),), *arguments, EXPERTS=experts, num_warps=1)
    return chosen, weights


def add_expert_outputs(launch: Launcher, residual: Tensor, outputs: Tensor, weights: Tensor) -> None:
    arguments = residual, outputs, weights, weights.shape[1], residual.shape[1]
    grid = len(residual), ceil_div(residual.shape[1], _VALUES)
    launch(moe.add_expert_outputs, grid, *arguments, COLUMNS=_VALUES)


def compile_experts(launch: Launcher, routing: ExpertRouting) -> None:
    launch, x = launch.compiling(), launch.empty(1, 1)
    route_by_token(launch, x, routing, launch.empty(1, dtype=torch.int16), launch.empty(1, dtype=torch.int64))
    chosen, weights = route(launch, x, routing, None)
    ExpertChoice(launch, chosen, routing.experts).tiles(1)
    add_expert_outputs(launch, x, x, weights)
