"""What joins the fake ranks of a team, as `layerline_shard.distributed.socket_mesh` joins real ones."""

from itertools import combinations

from simulation.clock import now


class Team:
    def __init__(self, network, size, patience):
        self.ranks = [None] * size  # of (shard, what it holds)
        self.is_cut = False
        self._network, self._patience, self._parted_at = network, patience, None

    @property
    def in_touch(self):
        if not all(self.ranks):
            return False
        pairs = combinations((shard for shard, _ in self.ranks), 2)
        return all(one.alive and other.alive and self._network.carries(one, other) for one, other in pairs)

    def must_wait(self):
        """For a rank that is out of touch. In the end that cuts the team, as a dead one does at once."""
        self._parted_at = None if self.in_touch else self._parted_at or now()
        if self._parted_at:
            dead = not all(shard.alive or shard.silent for shard, _ in self.ranks)
            self.is_cut |= dead or now() - self._parted_at > self._patience
        return bool(self._parted_at) and not self.is_cut
