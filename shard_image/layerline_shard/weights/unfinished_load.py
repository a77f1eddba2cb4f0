"""What a load that failed had got so far, which spares its next attempt from fetching that again."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from layerline_shard.weights.read_ahead import Buffer
from layerline_shard.weights.spans import Span

LoadedT = TypeVar("LoadedT")


class UnfinishedLoad:
    """Keeps the matrices and vectors of a layer that is not whole yet, and the buffers that are unread.

    Every attempt loads a layer's weights in the same order. All of it fits the memory planned for the layers.
    """

    def __init__(self) -> None:
        self.buffers: dict[Span, Buffer] = {}
        self.loaded_spans: list[Span] = []
        self._loaded: dict[tuple[Hashable, int], Any] = {}
        self._num_loads = Counter[Hashable]()
        self._spans_of_load: list[Span] | None = None

    def start_attempt(self) -> None:
        self._num_loads.clear()

    def forget_loaded(self) -> None:
        """Lets go of the weights so far, once their layer is whole."""
        self._loaded.clear()
        self.loaded_spans.clear()

    def drop(self) -> None:
        """Frees everything now, since a failure's traceback can keep this object alive."""
        self.forget_loaded()
        for span, buffer in self.buffers.items():
            buffer.free(span)
        self.buffers.clear()

    def note_read(self, spans: list[Span]) -> None:
        """Notes that the weight that is being loaded is made from `spans`."""
        if self._spans_of_load is not None:
            self._spans_of_load += spans

    def load_once(self, name: Hashable, load: Callable[[], LoadedT]) -> LoadedT:
        """Returns what `load` does, or what it did at this point of an earlier attempt."""
        if self._spans_of_load is not None:
            return load()  # It is only a step towards another weight.
        # Two matrices that are taken from one fused tensor can have the same name and shape.
        key = name, self._num_loads[name]
        self._num_loads[name] += 1
        if key not in self._loaded:
            self._spans_of_load = spans = list[Span]()
            try:
                self._loaded[key] = load()
            finally:
                self._spans_of_load = None
            self.loaded_spans += spans
        loaded: LoadedT = self._loaded[key]
        return loaded
