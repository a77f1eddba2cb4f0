"""A pass whose work is queued on a device, which the host need not wait for until it wants the results."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import RecordablePass, Rows

# A pass takes its rows as bytes or from a tensor on the device. None stands for the batch's tokens.
PassInputs = bytes | Tensor | None
# This returns the body's seconds and its rows that are not finite, once the device has run it. It is kept
# until then, so it must refer to no rows: a plan has memory for those of one step only.
Report = Callable[[], tuple[float, list[int]]]


class QueuedPass(NamedTuple):
    """What `PassOutput` has, for a pass that may still be running."""

    rows: Rows  # for work that is queued before the next pass
    report: Report


class QueueingPass(Protocol):
    """A recorded pass that can also return before the device has run it."""

    def queue(self, inputs: PassInputs, batch: Batch) -> QueuedPass: ...


@runtime_checkable
class QueueingBackend(Protocol):
    """A backend that never has to wait for its device, and that reads `Batch.slot_tables` there."""

    def record(self, forward_pass: RecordablePass) -> QueueingPass: ...

    def upload(self, batch: Batch) -> Batch:
        """Returns the batch in the form for ops that run outside a recorded pass."""

    def token_rows(self, uploaded: Batch) -> Tensor:
        """Returns the tokens of what `upload` returned, as rows of bytes."""


def as_byte_rows(inputs: bytes | Tensor, rows: int, row_bytes: int) -> NDArray[np.uint8] | Tensor:
    """Raises ValueError unless `inputs` has so many rows of that size."""
    if (size := inputs.nbytes if isinstance(inputs, Tensor) else len(inputs)) != rows * row_bytes:
        raise ValueError(f"a step's {size} bytes of input do not match its {rows} rows")
    if isinstance(inputs, Tensor):
        return inputs.view(torch.uint8).view(rows, row_bytes)
    return np.frombuffer(bytearray(inputs), np.uint8).reshape(rows, row_bytes)
