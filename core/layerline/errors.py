"""The one error that users see, on the command line or in a condition."""

from layerline.record import Record


class Problem(Record):
    """A `LayerlineError` as data, so that it can cross a process boundary."""

    reason: str
    message: str


class LayerlineError(Exception):
    """`reason` is a CamelCase condition reason; the message says what to do about it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def problem(self) -> Problem:
        return Problem(reason=self.reason, message=str(self))
