"""The requests that a coordinator sends to a shard."""

from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import LayerRange
from layerline.record import Record


class Caller(Record):
    coordinator: str = ""  # empty for anyone else


class FencedRequest(Caller):
    epoch: int
    revision: str


class LoadRequest(FencedRequest):
    model: ModelLocation
    layers: LayerRange
    pages: int
    neighbours: tuple[str, ...] = ()  # addresses of shards that may have some of the tensors
    rank: int = 0


class ReleaseRequest(FencedRequest):
    """Drops everything but `keep` of this revision, and resizes the KV pool of what is kept."""

    keep: tuple[LayerRange, ...]
    beside: tuple[str, ...] = ()  # other revisions that are left alone
    pages: int


class PullPagesRequest(FencedRequest):
    """Copies KV pages of loaded layers from the shard that ran them so far."""

    source_address: str
    layers: tuple[int, ...]
    pages: tuple[int, ...]


class ReadRowsRequest(Record):
    """Reads the KV of the first tokens of some pages. It changes nothing, so it has no epoch."""

    revision: str
    layer: int
    pages: tuple[int, ...]
    tokens: int


class RendezvousAddress(Record):
    """Where a rank waits for the higher ones of its team."""

    host: str = ""  # which the rank itself does not know
    port: int
    key: str


class RankConfig(Record):
    rank: int
    doors: tuple[RendezvousAddress, ...]


class ActivateRequest(FencedRequest):
    """Makes loaded layers a stage of the ring, or with no `layers` makes the shard stand by."""

    name: str
    layers: LayerRange | None
    threads: int
    # Upper bounds on `threads`, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None
    next_address: str | None
    detection_seconds: float
    team: RankConfig | None = None  # of a team, only rank 0 takes steps from the ring and passes them on


class PrefetchRequest(Record):
    """Fetches the tensors of some layers to disk. It touches nothing that serves, so it has no epoch."""

    model: ModelLocation
    layers: LayerRange
    rank: int = 0
