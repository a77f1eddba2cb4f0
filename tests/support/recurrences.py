"""Random weights for a recurrent layer of any shape."""

import numpy as np

from layerline.models.features import StateRule
from layerline_shard.backends.interface import Recurrence
from support.ops import on


def random_recurrence(ops, shape, tiled=False):
    """Returns the same weights for every backend. Only Mamba-2 has a convolution's bias and a skip."""
    rng, mamba = np.random.default_rng(0), shape.rule is StateRule.MAMBA2
    return Recurrence(
        shape,
        conv=on(ops, rng.normal(size=(shape.conv_width, shape.conv_channels))),
        conv_bias=on(ops, rng.normal(size=shape.conv_channels)) if mamba else None,
        decay_bias=on(ops, rng.normal(size=shape.decay_width)),
        decay_rate=on(ops, -rng.uniform(0.05, 0.5, shape.heads)),
        skip=on(ops, rng.normal(size=shape.heads)) if mamba else None,
        tiled=tiled,
    )
