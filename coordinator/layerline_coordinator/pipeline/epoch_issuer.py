"""Issues the epochs by which shards tell current requests from stale ones."""

import uuid
from collections.abc import Iterable


class EpochIssuer:
    """Holds the coordinator's identity and its latest epoch.

    The pipelines of two revisions share one, so that no epoch is used twice.
    """

    def __init__(self) -> None:
        self.identity = uuid.uuid4().hex
        self.epoch = 0

    def next_epoch(self, seen: Iterable[int]) -> int:
        """Returns an epoch above all that it has issued, and above those `seen` on shards."""
        self.epoch = max([self.epoch, *seen]) + 1
        return self.epoch
