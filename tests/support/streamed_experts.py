"""Random experts in host memory, batches for them, and their results on the CPU and on the GPU."""

import numpy as np
import torch

from layerline.models.features import Activation
from layerline.models.ggml_types import BLOCK_SIZES
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.interface import FeedForward, Linear
from support.blocks import random_rows


def random_experts(
    host, kinds, count, width, inner, rng, activation=Activation.SILU, limits=(0, 0), extras=True
):
    """`kinds` are the types of gate, up and down. With `extras`, each has biases and scales."""

    def linear(kind, rows, columns):
        data = random_rows(kind, count * rows, columns, rng)
        loaded = host.load_matrix(TensorInfo("m", (count, rows, columns), kind, 0), [data])
        if not extras:
            return Linear(loaded)
        # These scales bring the products near 1, where the activations are not yet straight lines.
        size = host.embed(loaded, np.arange(rows)).std().item() * columns**0.5
        scales = rng.uniform(1, 3, count).astype(np.float32) / np.float32(size)
        return Linear(
            loaded, torch.from_numpy(rng.standard_normal(count * rows, np.float32)), torch.tensor(scales)
        )

    gate = None if activation == Activation.RELU_SQUARED else linear(kinds[0], inner, width)
    return FeedForward(
        gate, linear(kinds[1], inner, width), linear(kinds[2], width, inner), activation, limits
    )


def least_sides(kind):
    """Returns a width of several blocks, and an inner size. Neither need fill a tile."""
    block = BLOCK_SIZES[kind][0]
    return (320, 96) if block == 32 else (2 * block, block) if block > 64 else (320, 64)


def hard_rows(rows, width, rng):
    """Returns rows with outliers, zeros, tiny values, NaN and infinity among plain ones."""
    x = rng.standard_normal((rows, width), np.float32) * rng.uniform(0.1, 2, (rows, width // 32)).repeat(
        32, 1
    )
    x[0, rng.integers(width)], x[1, rng.integers(width)] = 5000, -900
    x[2], x[3, : width // 2] = 0, 0
    x[4:7] *= np.array([[1e-28], [1e-31], [1e-40]])
    x[7, -1], x[8, 0] = np.nan, np.inf
    return torch.from_numpy(x.astype(np.float32))


def random_choices(rows, among, used, rng):
    chosen = np.stack([rng.permutation(among)[:used] for _ in range(rows)]).astype(np.int32)
    return torch.from_numpy(chosen), torch.from_numpy(rng.random((rows, used), np.float32))


def on_the_cpu(host, mlps, x, chosen, weights):
    out = torch.zeros(x.shape)
    host.add_experts(out, x, None, mlps, chosen, weights)
    return out


def on_the_gpu(streamed, *batch):
    return streamed.run(*(tensor.to(streamed.ops.launch.device) for tensor in batch)).cpu()


def assert_same_bits(actual, expected):
    """Only a NaN's own bits may differ."""
    one, other = (
        tensor.nan_to_num(12345.0, np.inf, -np.inf).view(torch.int32) for tensor in (actual, expected)
    )
    np.testing.assert_array_equal(one.numpy(), other.numpy())
