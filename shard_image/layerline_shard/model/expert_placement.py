"""Keeps each layer's routed experts on the side that the plan names: on the device, or in host memory."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import ref

from layerline.errors import LayerlineError
from layerline.models.feed_forward import MLP, Experts
from layerline.models.gguf_header import TensorInfo
from layerline.models.layout import Architecture
from layerline.models.tensor_types import loaded_bytes
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.shard_state import HostSpeeds
from layerline_shard.backends.interface import Backend, FeedForward
from layerline_shard.model.expert_offload import AddOutputs, HostExperts, HostSide, RoutedRows

# It loads an MLP into the given backend of the host, or else onto the device.
LoadMlp = Callable[[MLP, Backend[Any] | None], FeedForward[Any]]


@dataclass(frozen=True)
class DeviceExperts:
    """One layer's routed experts on the device that has the rest of the layer."""

    ops: Backend[Any]
    mlps: FeedForward[Any]

    def start(self, routed: RoutedRows, *, overlap: bool) -> AddOutputs:
        x, norm, chosen, weights, _ = routed
        return lambda total: self.ops.add_experts(total, x, norm, self.mlps, chosen, weights)


@dataclass
class RoutedExperts:
    """A layer's reference to its experts, which may change sides while the layer and its KV stay."""

    held: DeviceExperts | HostExperts | None  # None from their release on one side to their load on the other

    def start(self, routed: RoutedRows, *, overlap: bool) -> AddOutputs:
        """Starts the experts on rows that must stay as they are until the result is called."""
        if self.held is None:
            raise ValueError("a layer's experts are not loaded")
        return self.held.start(routed, overlap=overlap)


class ExpertPlacement:
    """Loads, moves and frees the routed experts of one model's layers.

    It changes a layer under `step_lock`, which waits for queued steps too. It then calls `forget_passes`,
    since recordings point at weights.
    """

    def __init__(
        self,
        model: Architecture,
        ops: Backend[Any],
        options: ModelOptions,
        step_lock: AbstractContextManager[Any],
        forget_passes: Callable[[], None],
    ) -> None:
        self._model, self._ops, self._options = model, ops, options
        self._step_lock, self._forget_passes = step_lock, forget_passes
        self._blocks = {index: layer.experts for index, layer in enumerate(model.blocks) if layer.experts}
        self._layers: dict[int, RoutedExperts] = {}  # It is replaced and never mutated, for other threads.
        self._wanted_on_host: Collection[int] = ()
        self._moving: set[int] = set()  # the layers whose experts have yet to change sides
        self._threads = 1
        self._speeds: HostSpeeds | None = None
        # The host's threads and pinned memory go with the last experts that use them.
        self._host: Callable[[], HostSide | None] = lambda: None

    def plan(self, on_host: Collection[int], threads: int, speeds: HostSpeeds | None = None) -> None:
        """Says which layers' experts the next loads put in host memory, and how many threads they get.

        `speeds` tell from how many rows a step streams them to the device. Without any, none does.
        """
        if strays := sorted(set(on_host) - self._blocks.keys()):
            raise LayerlineError("InvalidLayers", f"layer {strays[0]} has no experts to keep in host memory")
        if on_host and (self._model.ranks > 1 or self._ops.name == "reference"):
            raise LayerlineError(
                "InvalidLayers",
                "experts cannot be in host memory under tensor parallelism or the reference backend",
            )
        self._wanted_on_host, self._speeds = frozenset(on_host), speeds
        if on_host:
            self._threads = max(1, threads)
            self.limit_threads(None)

    def limit_threads(self, most: int | None) -> None:
        """Sets an upper bound on the CPU's threads for the following steps."""
        if host := self._host():
            host.threads = min(self._threads, most or self._threads)

    def load(self, block: Experts, load_mlp: LoadMlp) -> RoutedExperts:
        """Loads the experts of a layer that is being loaded."""
        index = next(index for index, own in self._blocks.items() if own is block)
        experts = RoutedExperts(self._load(index, load_mlp))
        self._layers = self._layers | {index: experts}
        return experts

    def begin_moves(self, layers: Iterable[int]) -> list[int]:
        """Returns those of the loaded `layers` whose experts must `move` to the planned side.

        The ones that leave the device come first, so that it has room for the others.
        """
        wrong = [index for index in layers if not self._is_on_side(index, self._wanted_on_host)]
        self._set_moving(set(wrong))
        return sorted(wrong, key=lambda index: index not in self._wanted_on_host)

    def move(self, index: int, load_mlp: LoadMlp) -> None:
        """Loads a layer's experts on the planned side while steps go on, and then frees any other copy."""
        self._replace(index, self._load(index, load_mlp))
        self._set_moving(self._moving - {index})

    def free_misplaced(self, on_host: Collection[int]) -> None:
        """Frees the experts that are not on the side that `on_host` gives them. Their layers cannot run."""
        for index, experts in self._layers.items():
            if experts.held and not self._is_on_side(index, on_host):
                self._replace(index, None)

    def keep_only(self, layers: Collection[int]) -> None:
        """Lets go of the other layers' experts."""
        self._layers = {index: experts for index, experts in self._layers.items() if index in layers}

    def holds(self, layers: Iterable[int]) -> bool:
        """Tells whether all the loaded `layers` have their experts, on either side."""
        return all(experts.held for index in layers if (experts := self._layers.get(index)))

    @property
    def on_host(self) -> list[int]:
        return sorted(i for i, experts in self._layers.items() if isinstance(experts.held, HostExperts))

    def loaded_bytes(self, layers: Iterable[int]) -> int:
        """Returns how much host memory these layers' experts take there."""
        return sum(loaded_bytes(p.matrix) for index in layers for p in self._blocks[index].mlps.projections)

    def tensors(self, layers: Iterable[int]) -> list[TensorInfo]:
        """Returns what has to be fetched for these layers' experts."""
        tensors = []
        for index in layers:
            projections = self._blocks[index].mlps.projections
            names = {t.name for p in projections for t in (p.matrix, p.bias, p.scale, *p.parts) if t}
            tensors += [t for t in self._model.layer_tensors(index).values() if t.name in names]
        return tensors

    def _is_on_side(self, index: int, on_host: Collection[int]) -> bool:
        experts = self._layers.get(index)
        return not experts or isinstance(experts.held, HostExperts if index in on_host else DeviceExperts)

    def _set_moving(self, layers: set[int]) -> None:
        """Stops streaming during moves, since a card has room for it only once its experts have left."""
        self._moving = layers
        if (host := self._host()) and host.may_stream == bool(layers):
            with self._step_lock:
                host.may_stream = not layers

    def _load(self, index: int, load_mlp: LoadMlp) -> DeviceExperts | HostExperts:
        block = self._blocks[index]
        if index not in self._wanted_on_host:
            return DeviceExperts(self._ops, load_mlp(block.mlps, None))
        host = self._host() or HostSide(self._ops, self._options, self._speeds)
        self._host, host.may_stream = ref(host), not self._moving
        self.limit_threads(None)
        return HostExperts(host, load_mlp(block.mlps, host.cpu), block.routing.used)

    def _replace(self, index: int, held: DeviceExperts | HostExperts | None) -> None:
        experts = self._layers[index]
        with self._step_lock:
            self._forget_passes()
            old, experts.held = experts.held, held
        del old  # Unmapping gigabytes takes too long to hold up steps for.
