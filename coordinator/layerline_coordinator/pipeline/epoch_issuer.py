"""Who gives the shards orders. The rings of two revisions share it, so that no epoch is used twice."""

import uuid
from collections.abc import Iterable


class EpochIssuer:
    def __init__(self) -> None:
        self.identity = uuid.uuid4().hex
        self.epoch = 0

    def next_epoch(self, seen: Iterable[int]) -> int:
        self.epoch = max([self.epoch, *seen]) + 1
        return self.epoch
