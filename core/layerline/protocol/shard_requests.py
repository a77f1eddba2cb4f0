"""Defines the control requests that a coordinator sends to a shard."""

from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import DEFAULT_STEP_ROWS, LayerRange
from layerline.record import Record


class Caller(Record):
    """Tells a shard who is calling."""

    coordinator: str = ""  # the coordinator's incarnation; empty for any other caller


class FencedRequest(Caller):
    """A request that carries its coordinator's epoch, so that a shard can refuse a stale one."""

    epoch: int
    revision: str


class LoadRequest(FencedRequest):
    """Has a shard load some layers into memory, beside any that it holds, with a KV pool of `pages`."""

    model: ModelLocation
    layers: LayerRange
    pages: int
    window_pages: int = 0  # as in `Sizing`
    state_slots: int = 0
    mtp: bool = False
    step_rows: int = DEFAULT_STEP_ROWS
    step_tokens: int = 0  # 0 from a coordinator that does not say
    # As in `Assignment`. A layer that is held with its experts on the other side is loaded again.
    host_experts: tuple[int, ...] = ()
    host_threads: int = 0
    neighbours: tuple[str, ...] = ()  # addresses of shards that may have some of the tensors
    rank: int = 0


class ReleaseRequest(FencedRequest):
    """Has a shard drop everything but the layers in `keep`, and resize the KV pool of those."""

    keep: tuple[LayerRange, ...]
    beside: tuple[str, ...] = ()  # other revisions that are left alone
    pages: int
    window_pages: int = 0  # as in `Sizing`
    state_slots: int = 0
    mtp: bool = False
    step_rows: int = DEFAULT_STEP_ROWS
    step_tokens: int = 0  # as in `LoadRequest`
    # The kept layers whose experts belong in host memory. Experts that are on the wrong side are dropped.
    # With None, as while the old plan serves, all stay where they are.
    host_experts: tuple[int, ...] | None = None


class PullPagesRequest(FencedRequest):
    """Has a shard copy the KV pages of layers that it has loaded from the shard that ran them so far."""

    source_address: str
    layers: tuple[int, ...]
    # Each cache takes the numbers of its own group.
    pages: tuple[int, ...]
    window_pages: tuple[int, ...] = ()
    state_slots: tuple[int, ...] = ()
    mtp: bool = False  # The pulling shard sets it, to get any MTP head's KV for `pages` as well.


class ReadRowsRequest(Record):
    """Reads the KV of the first tokens of some pages. It changes nothing, so it has no epoch."""

    revision: str
    layer: int
    pages: tuple[int, ...]
    tokens: int
    cache: int = 0  # which of the layer's caches
    position: int = 0  # of the first token


class RendezvousAddress(Record):
    """The place where a rank waits for the higher ranks of its tensor-parallel group to connect."""

    host: str = ""  # The coordinator fills this in, since a rank does not know how others reach it.
    port: int
    key: str


class RankConfig(Record):
    """Tells a shard its rank in a tensor-parallel group, and where to meet the other ranks."""

    rank: int
    doors: tuple[RendezvousAddress, ...]  # one for each rank, in order


class ActivateRequest(FencedRequest):
    """Makes a shard's loaded layers a stage of the pipeline. With no `layers`, the shard stands by."""

    name: str
    layers: LayerRange | None
    threads: int
    # Upper bounds on `threads`, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None
    next_address: str | None  # None for the last stage, and for every rank but 0
    detection_seconds: float
    # In a tensor-parallel group, only rank 0 takes steps from the pipeline and passes them on.
    team: RankConfig | None = None


class PrefetchRequest(Record):
    """Fetches the tensors of some layers to disk. It affects nothing that serves, so it has no epoch."""

    model: ModelLocation
    layers: LayerRange
    rank: int = 0
    mtp: bool = False  # as in `Sizing`
