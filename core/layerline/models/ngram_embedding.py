"""Embeddings of each token's last few tokens, which a hash finds in a table that is too large for memory."""

from dataclasses import dataclass, replace
from typing import Self

from layerline.models.cache_spec import CacheSpec
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection, rows_of
from layerline.models.rank_share import RankShare

# On a shard's disk, a checksum follows every so many bytes of a table, so that a row is cheap to check.
SECTOR_BYTES, SECTOR_CHECKSUM_BYTES = 2048, 8


class DiskTable(TensorInfo):
    """Consecutive rows of a tensor that a shard keeps on its disk, and reads only as tokens name them."""

    @property
    def disk_bytes(self) -> int:
        return self.size + -(-self.size // SECTOR_BYTES) * SECTOR_CHECKSUM_BYTES


@dataclass(frozen=True)
class HashHead:
    """One of the rows that a token looks up. It is the hash of `length` tokens, modulo `rows`."""

    length: int
    first_row: int  # in the file's tensor
    rows: int


@dataclass(frozen=True)
class NgramHash:
    """Hashes n tokens, the newest first, as the exclusive or of each one's id times its multiplier."""

    multipliers: tuple[int, ...]
    heads: tuple[HashHead, ...]
    padding: int  # the token that stands for those before a sequence's start
    padding_resets: bool = False  # That token also hides all before it from the tokens after it.
    token_map: tuple[int, ...] = ()  # if set, the id to hash for each token

    @property
    def history(self) -> int:
        """How many tokens before its own a token's hash depends on."""
        return len(self.multipliers) - 1

    @property
    def rows(self) -> range:
        """The rows of the file's tensor that the heads lie in."""
        first = min(head.first_row for head in self.heads)
        return range(first, max(head.first_row + head.rows for head in self.heads))


@dataclass(frozen=True)
class DilatedConvolution:
    """A norm, a causal convolution of each channel over every `dilation`th token, and SiLU."""

    norm: TensorInfo
    taps: TensorInfo  # [channel, tap], with the oldest token's tap first
    dilation: int


@dataclass(frozen=True)
class NgramEmbedding:
    """Adds the embeddings of a token's n-grams to every residual stream, before the layer's other blocks.

    The heads' rows, side by side, are projected to a key for each stream and then one value. Each stream
    takes the value behind a gate, which is made from the product of the normalised stream and key. With a
    `convolution`, it also takes that of the gated values.
    """

    hash: NgramHash
    stored: TensorInfo  # the file's tensor, which may have other layers' rows too
    scale: TensorInfo | None  # one factor for all the rows
    projections: tuple[Projection, ...]
    streams: int
    gate_weights: tuple[TensorInfo, ...]  # Their product weighs the dimensions in the gates.
    convolution: DilatedConvolution | None = None

    @property
    def table(self) -> DiskTable:
        """The part of `stored` that this block reads."""
        return DiskTable(**vars(rows_of(self.stored, self.hash.rows.start, len(self.hash.rows))))

    @property
    def embedded_width(self) -> int:
        """The floats in the rows of all heads, whichever ranks hold them."""
        return self.projections[0].matrix.columns

    @property
    def width(self) -> int:
        """The floats that it produces for one token. Rows are copied on their way from the disk."""
        projected = sum(projection.matrix.rows for projection in self.projections)
        return 3 * self.embedded_width + projected * (2 if self.convolution else 1)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        if not (convolution := self.convolution):
            return ()
        channels, taps = convolution.taps.shape
        return (CacheSpec(KvShape.of_rows(channels, exact=True), (taps - 1) * convolution.dilation + 1),)

    def for_rank(self, share: RankShare) -> Self:
        """Keeps a rank's heads, if they divide evenly. Ranks gather the rows, and each does all the rest."""
        count, spare = divmod(len(self.hash.heads), share.ranks)
        own = self.hash.heads[share.rank * count :][:count]
        return self if spare else replace(self, hash=replace(self.hash, heads=own))
