"""The parts of the stream, which is the row for each token that passes from layer to layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from layerline.models.layout import Architecture
from layerline_shard.backends.interface import Backend
from layerline_shard.model.scratch import contiguous


class Stream(NamedTuple):
    """Views of some tokens' rows. A part that the model lacks has no columns."""

    residual: Tensor  # the residual streams, side by side
    vectors: Tensor  # per-layer embeddings
    carried: Tensor  # a `Carried` of the layout names some of these columns

    @classmethod
    def of(cls, rows: Tensor, model: Architecture) -> "Stream":
        return cls(
            *rows.tensor_split([model.residual_width, model.stream_width - model.carried_width], dim=1)
        )


@contextmanager
def updating(ops: Backend[Any], rows: Tensor, model: Architecture) -> Iterator[Stream]:
    """Lends the parts of `rows` for layers to update, with the residual as contiguous rows."""
    stream = Stream.of(rows, model)
    if model.stream_width == model.residual_width:
        yield stream
        return
    residual = contiguous(ops, "residual", stream.residual)
    yield stream._replace(residual=residual)
    ops.copy(residual[:, None], stream.residual[:, None])
