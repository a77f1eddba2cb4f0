"""Which GGUF tensor types load, and how much memory a tensor or a row of the KV cache takes."""

from collections.abc import Iterable

from layerline.errors import LayerlineError
from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import KvType
from layerline.quantity import format_bytes


def _types(names: str) -> tuple[TensorType, ...]:
    return tuple(TensorType[name] for name in names.split())


# These have kernels, and are held without loss.
FAST_TYPES = _types("F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4")
# These are converted at load, which takes time and memory.
WIDENED_TYPES = _types("IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4")
WIDENED_TO = TensorType.Q8_0

# A block of these types is larger in memory than in the file, as its six-bit scales are held as whole bytes.
_EXTRA_BYTES = {TensorType.Q3_K: 4, TensorType.IQ4_XS: 2}
_PANEL_ROWS = 16
_LEAST_BLOCK_COLUMNS = 32
_LEAST_KV_BLOCK = 16


def check_type(tensor: TensorInfo) -> None:
    if tensor.type not in FAST_TYPES + WIDENED_TYPES:
        supported = ", ".join(kind.name for kind in FAST_TYPES + WIDENED_TYPES)
        raise LayerlineError(
            "UnsupportedModel", f"tensor {tensor.name} has type {tensor.type.name}; supported are {supported}"
        )


def loaded_bytes(tensor: TensorInfo) -> int:
    """Returns a tensor's size in a shard's memory.

    A vector is held as float32. A matrix, or a whole stack of them, is padded to whole panels.
    """
    if len(tensor.shape) == 1:
        return 4 * tensor.columns
    values, size = BLOCK_SIZES[WIDENED_TO if tensor.type in WIDENED_TYPES else tensor.type]
    row_bytes = (
        _round_up(tensor.columns, _LEAST_BLOCK_COLUMNS) // values * (size + _EXTRA_BYTES.get(tensor.type, 0))
    )
    return _round_up(tensor.rows, _PANEL_ROWS) * row_bytes


def type_notes(tensors: Iterable[TensorInfo]) -> tuple[str, ...]:
    """Returns a note for the user if any of these tensors is converted at load."""
    widened = [tensor for tensor in tensors if tensor.type in WIDENED_TYPES]
    if not widened:
        return ()
    names = ", ".join(sorted({tensor.type.name for tensor in widened}))
    in_file, held = sum(tensor.size for tensor in widened), sum(map(loaded_bytes, widened))
    return (
        f"tensors of type {names} have no kernel of their own and are held as {WIDENED_TO.name}, "
        f"in {format_bytes(held)} where the file has {format_bytes(in_file)}",
    )


def kv_tensor_type(kind: KvType) -> TensorType:
    return TensorType[kind.upper()]


def kv_row_bytes(kind: KvType, width: int) -> int:
    """Returns the size of one token's key, or value, in one head of `width` dimensions."""
    values, size = BLOCK_SIZES[kv_tensor_type(kind)]
    if width % _LEAST_KV_BLOCK:
        raise LayerlineError(
            "UnsupportedModel", f"the head size {width} is not a multiple of {_LEAST_KV_BLOCK}"
        )
    if width % values:
        raise LayerlineError(
            "UnsupportedModel",
            f"a KV cache of type {kind} needs a head size that is a multiple of {values}, and this "
            f"model's is {width}; choose f16, bf16 or f32",
        )
    return width // values * size


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
