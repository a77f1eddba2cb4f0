"""The feed-forward blocks as plain data, and how tensor-parallel ranks divide their widths."""

import math
from dataclasses import dataclass, replace

from layerline.models.features import Activation, ExpertRouting
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection
from layerline.models.rank_share import RankShare, block_values

_LEAST_COLUMNS = 32


@dataclass(frozen=True)
class MLP:
    """A feed-forward block. Only `Activation.RELU_SQUARED` has no gate."""

    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation = Activation.SILU
    output_gate: Projection | None = None  # one row, whose sigmoid multiplies the whole result
    limits: tuple[float, float] = (0.0, 0.0)  # of the gate and of up, for an activation that takes them

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(filter(None, (self.gate, self.up, self.down, self.output_gate)))

    @property
    def width(self) -> int:
        return self.down.matrix.columns

    def obstacle(self, ranks: int) -> str | None:
        """Returns why `ranks` cannot divide the block, or None if they can."""
        blocks = self._num_blocks
        if blocks < ranks:
            return f"{self.down.matrix.name} is only {blocks} block{'s' * (blocks > 1)} wide"
        return None

    def for_rank(self, share: RankShare) -> "MLP":
        start, stop = (
            min(self.width, self._cut_multiple * -(-edge * self._num_blocks // share.ranks))
            for edge in (share.rank, share.rank + 1)
        )
        own = range(start, stop)
        return replace(
            self,
            gate=self.gate and share.rows(self.gate, own),
            up=share.rows(self.up, own),
            down=share.columns(self.down, own),
        )

    @property
    def _cut_multiple(self) -> int:
        """The number of columns at whose multiples the down projection may be cut."""
        return math.lcm(block_values(self.down.matrix), _LEAST_COLUMNS)

    @property
    def _num_blocks(self) -> int:
        return -(-self.width // self._cut_multiple)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: a router, and an MLP whose projections are stacks with a matrix for each."""

    router: Projection
    routing: ExpertRouting
    mlps: MLP
    choice_bias: TensorInfo | None = None
    # The experts work in a narrower space, which these lead into and out of.
    latent_down: Projection | None = None
    latent_up: Projection | None = None
    latent_norm: TensorInfo | None = None  # for the sum of the experts' results, before `latent_up`
    token_table: TensorInfo | None = None  # it lists each token's experts, which the router then only weights
    norm: TensorInfo | None = None  # the experts read this in place of the layer's `ffn_norm`
    router_norm: TensorInfo | None = None  # and the router this, divided by the root of its length
    post_norm: TensorInfo | None = None

    @property
    def shared_projections(self) -> tuple[Projection, ...]:
        """The matrices that every token uses, whichever experts it chooses."""
        return tuple(filter(None, (self.router, self.latent_down, self.latent_up)))

    @property
    def width(self) -> int:
        """The floats that the block produces for one token."""
        size = self.mlps.up.matrix.columns
        sums = 2 * bool(self.latent_up or self.post_norm) + bool(self.latent_norm)
        return self.routing.used * (self.mlps.width + size) + sums * size

    def obstacle(self, ranks: int) -> str | None:
        return self.mlps.obstacle(ranks)

    def for_rank(self, share: RankShare) -> "Experts":
        return replace(self, mlps=self.mlps.for_rank(share))
