"""Shares a device's rows of penalty counts among the sequence slots."""

import numpy as np
from numpy.typing import NDArray


class CountRows:
    """Gives slots rows, and takes the least recently used row from its slot when it needs one."""

    def __init__(self, num_rows: int, num_slots: int) -> None:
        self.row_of = np.full(num_slots, -1, np.int32)
        self._owners = np.zeros(num_rows, np.intp)  # Slot 0 stands for none.
        self._last_used = np.zeros(num_rows, np.int64)
        self._step = 0

    def begin_step(self, slots: NDArray[np.intp]) -> None:
        """Keeps the rows of these slots from being taken during this step."""
        self._step += 1
        self._last_used[self._owners == 0] = 0
        rows = self.row_of[slots]
        self._last_used[rows[rows >= 0]] = self._step

    def take(self, slot: int) -> int:
        """Returns a row, which the caller must fill. With slot 0 it serves only this step."""
        row = int(self._last_used.argmin())
        self.release(int(self._owners[row]))
        self._owners[row], self._last_used[row] = slot, self._step
        if slot:
            self.row_of[slot] = row
        return row

    def release(self, slot: int) -> None:
        if (row := self.row_of[slot]) >= 0:
            self.row_of[slot], self._owners[row] = -1, 0
