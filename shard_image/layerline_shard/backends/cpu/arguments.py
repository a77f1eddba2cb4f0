"""Converts the ops' arguments to the forms that the extension takes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline_shard.backends import _native
from layerline_shard.backends.interface import Norm
from layerline_shard.backends.kv_layout import LayerCache


def optional_array(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.numpy()


def norm_argument(norm: Norm | None) -> "_native.Norm":
    return None if norm is None else (norm.weight.numpy(), norm.epsilon)


def cache_argument(cache: LayerCache) -> "_native.Cache":
    kv, memory, windowed = cache.shape, cache.tensor.numpy(), cache.group is CacheGroup.WINDOW
    key_type, value_type = int(cache.key_type), int(cache.value_type)
    return memory, key_type, kv.key_size, value_type, kv.value_size, kv.latent, windowed, kv.ratio
