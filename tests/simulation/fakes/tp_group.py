"""The connections between the ranks of a fake tensor-parallel group."""

from itertools import combinations

from simulation.clock import now


class TPGroup:
    """A group's ranks. It breaks for good once a rank has died, left or been out of touch for too long."""

    def __init__(self, network, size, timeout):
        self.ranks = [None] * size  # Each becomes a pair of a shard and the model that it has loaded.
        self.broken = False
        self._network, self._timeout, self._parted_at = network, timeout, None

    @property
    def connected(self):
        if not all(self.ranks):
            return False
        pairs = combinations((shard for shard, _ in self.ranks), 2)
        return all(one.alive and other.alive and self._network.carries(one, other) for one, other in pairs)

    def must_wait(self):
        """Returns whether a step must wait for a rank that is out of touch, and may break the group."""
        self._parted_at = None if self.connected else self._parted_at or now()
        if self._parted_at:
            dead = not all(shard.alive or shard.silent for shard, _ in self.ranks)
            self.broken |= dead or now() - self._parted_at > self._timeout
        return bool(self._parted_at) and not self.broken
