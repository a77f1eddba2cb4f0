"""Which GGUF tensor types load, and how much memory a tensor or a row of the KV cache takes."""

from layerline.errors import LayerlineError
from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import KvType


def _types(names: str) -> tuple[TensorType, ...]:
    return tuple(TensorType[name] for name in names.split())


# Every backend multiplies these as they are stored, without loss.
SUPPORTED_TYPES = _types(
    "F32 F16 BF16 F8_E4M3 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4 "
    "IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0"
)

# A block of these types is larger in memory than in the file, since the CPU kernels hold it in a form that
# is quicker to unpack.
_EXTRA_BYTES = {
    TensorType.IQ4_XS: 2,
    **dict.fromkeys(_types("Q3_K IQ3_XXS IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ1_0"), 4),
    **dict.fromkeys(_types("IQ3_S IQ2_S"), 8),
}
_PANEL_ROWS = 16
_LEAST_BLOCK_COLUMNS = 32
_LEAST_KV_BLOCK = 16


def check_type(tensor: TensorInfo) -> None:
    if tensor.type not in SUPPORTED_TYPES:
        supported = ", ".join(kind.name for kind in SUPPORTED_TYPES)
        raise LayerlineError(
            "UnsupportedModel", f"tensor {tensor.name} has type {tensor.type.name}; supported are {supported}"
        )


def loaded_bytes(tensor: TensorInfo) -> int:
    """Returns a tensor's size in a shard's memory.

    A vector is held as float32. A matrix, or a whole stack of them, is padded to whole panels.
    """
    if len(tensor.shape) == 1:
        return 4 * tensor.columns
    values, size = BLOCK_SIZES[tensor.type]
    row_bytes = (
        _round_up(tensor.columns, _LEAST_BLOCK_COLUMNS) // values * (size + _EXTRA_BYTES.get(tensor.type, 0))
    )
    return _round_up(tensor.rows, _PANEL_ROWS) * row_bytes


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
