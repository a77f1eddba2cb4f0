"""Temporary rows, which a backend lends by name. Each is valid until its name is used again."""

from typing import Any

from torch import Tensor

from layerline_shard.backends.interface import Backend


def zeros(ops: Backend[Any], name: str, like: Tensor) -> Tensor:
    """Returns rows of zeros to accumulate into."""
    rows = ops.scratch_rows(name, *like.shape)
    ops.zero(rows)
    return rows


def contiguous(ops: Backend[Any], name: str, view: Tensor) -> Tensor:
    """Returns a contiguous copy of a view, which is [token, column] or [token, head, dimension]."""
    heads = view if view.dim() == 3 else view[:, None]
    rows = ops.scratch_rows(name, len(view), heads.shape[1] * heads.shape[2])
    ops.copy(heads, rows.view(heads.shape))
    return rows.view(view.shape)
