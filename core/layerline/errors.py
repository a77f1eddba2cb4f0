"""The one error type that users see, on the command line or in a condition, and its shared reasons."""

from layerline.record import Record

# A peer does not respond, which waiting may cure.
UNREACHABLE = "Unreachable"
SHARD_LOST = "ShardLost"
LINK_FAILED = "LinkFailed"
STALE_ORDER = "StaleOrder"
SHARD_BUSY = "ShardBusy"
HANDED_OVER = "HandedOver"
SOURCE_UNAVAILABLE = "SourceUnavailable"
# The model was replaced before a request had its first token, so the request starts again on the new one.
MODEL_REPLACED = "ModelReplaced"
# A recovery deals with these reasons by itself.
TRANSIENT = (UNREACHABLE, SHARD_LOST, LINK_FAILED, STALE_ORDER, SHARD_BUSY)
# A shard exits with these when its GPU fails, or runs out of memory, in a step.
DEVICE_FAULT_EXIT, DEVICE_FULL_EXIT = 70, 71


class Problem(Record):
    """A `LayerlineError` as data, so that it can cross a process boundary."""

    reason: str
    message: str


class LayerlineError(Exception):
    """A failure that a user is told of.

    `reason` is a CamelCase condition reason, and the message says what to do about it.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def problem(self) -> Problem:
        return Problem(reason=self.reason, message=str(self))
