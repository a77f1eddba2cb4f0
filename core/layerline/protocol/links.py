"""What is known of the network between two shards, or between a shard and its coordinator."""

from pydantic import Field

from layerline.record import Record

COORDINATOR = ""  # as one end of a link; no shard has this name


class Link(Record):
    """Taken to be the same in both directions."""

    delay_seconds: float = Field(0.0, ge=0, allow_inf_nan=False)  # one way
    seconds_per_byte: float = Field(0.0, ge=0, allow_inf_nan=False)  # 0 if it was not measured

    def seconds(self, size: int) -> float:
        return self.delay_seconds + size * self.seconds_per_byte

    @property
    def typical_seconds(self) -> float:
        """For comparing links: about what one token's activations take."""
        return self.seconds(16 << 10)


class SurveyRequest(Record):
    """Measures the links to some shards. It touches nothing that serves, so it has no epoch."""

    addresses: tuple[str, ...]


class Survey(Record):
    links: dict[str, Link]  # by address, of those that answered in time
