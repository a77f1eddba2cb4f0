"""Describes the network between two shards, or between a shard and its coordinator."""

from pydantic import Field

from layerline.record import Record

COORDINATOR = ""  # names the coordinator as one end of a link, since no shard can have this name


class Link(Record):
    """The delay and the bandwidth of one link, which are taken to be the same in both directions."""

    delay_seconds: float = Field(0.0, ge=0, allow_inf_nan=False)  # one way
    seconds_per_byte: float = Field(0.0, ge=0, allow_inf_nan=False)  # 0 if it was not measured

    def seconds(self, size: int) -> float:
        """Returns how long a message of `size` bytes takes."""
        return self.delay_seconds + size * self.seconds_per_byte

    @property
    def typical_seconds(self) -> float:
        """The time that one token's activations roughly take, by which links are compared."""
        return self.seconds(16 << 10)


class SurveyRequest(Record):
    """Asks a peer to measure its links to some shards. It affects nothing that serves, so it has no epoch."""

    addresses: tuple[str, ...]


class Survey(Record):
    """The links that a peer has measured."""

    links: dict[str, Link]  # by address; a shard that did not reply in time is left out
