"""Writes a GGUF file from a checkpoint's settings, tokenizer and weights."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    quant_shape_to_byte_shape,
)
from numpy.typing import NDArray

from layerline.convert.families.base import FamilyConfig
from layerline.convert.families.registry import read_config
from layerline.convert.json_files import unsupported
from layerline.convert.quantization import Weight
from layerline.convert.safetensors_reader import StoredTensor, read_checkpoint
from layerline.convert.sampling_defaults import add_sampling, read_sampling
from layerline.convert.tokenizer.vocabulary import add_vocabulary

QUANTIZATIONS = ("Q8_0", "Q4_0", "F16")
# This is part of cache keys and revisions, so raise it whenever the same input would give other bytes.
# Version 2 adds the sampling defaults. Resources that are pinned to version 1 still need its very bytes.
CONVERTER_VERSION = 2
_MAX_DIRTY_BYTES = 256 << 20


def lowest_version(folder: Path) -> int:
    """Returns the first version that writes today's bytes for this model, which then keeps its revision."""
    return CONVERTER_VERSION if read_sampling(folder) else 1


def check_convertible(folder: Path) -> None:
    """Refuses what can be refused before the weights are downloaded."""
    _describe(folder, read_config(folder))


def convert(
    folder: Path,
    target: Path,
    quantization: str,
    *,
    name: str,
    version: int = CONVERTER_VERSION,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Converts the checkpoint in `folder`. `target` appears only once it is whole.

    `progress` is told the bytes of input that are done, and their total.
    """
    if quantization not in QUANTIZATIONS:
        raise unsupported(f"the quantization must be one of {', '.join(QUANTIZATIONS)}, not {quantization}")
    config = read_config(folder)
    writer, computed, weights, types = _lay_out(
        folder, config, read_checkpoint(folder), quantization, name, version
    )

    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        _write_header(writer, partial)
        # The writer takes only whole tensors, so their data is appended here.
        with partial.open("ab") as file:
            writer.write_padding(file, file.tell())
            for values in computed.values():
                file.write(values.tobytes())
                writer.write_padding(file, file.tell())
            done, total = 0, sum(weight.source_bytes for weight in weights)
            progress(done, total)
            for weight, tensor_type in zip(weights, types, strict=True):
                _write_synced(file, weight.encode(tensor_type))
                writer.write_padding(file, file.tell())
                done += weight.source_bytes
                progress(done, total)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _write_synced(file: BinaryIO, slices: Iterable[NDArray[Any]]) -> None:
    """Writes a tensor, and syncs it as it goes, since dirty pages count against a container's memory."""
    synced = file.tell()
    for encoded in slices:
        file.write(encoded.tobytes())
        if file.tell() - synced > _MAX_DIRTY_BYTES:
            synced = file.tell()
            os.fsync(file.fileno())
    file.flush()
    os.fsync(file.fileno())


def write_hollow(folder: Path, checkpoint: dict[str, StoredTensor], target: Path, quantization: str) -> None:
    """Writes a sparse file with the header and the size that a conversion would have. It reads no weights."""
    writer, *_ = _lay_out(
        folder, read_config(folder), checkpoint, quantization, target.stem, CONVERTER_VERSION
    )
    sizes = [tensor.nbytes for tensor in writer.tensors[0].values()]
    _write_header(writer, target)
    os.truncate(
        target, sum(writer.ggml_pad(size, writer.data_alignment) for size in (target.stat().st_size, *sizes))
    )


def _lay_out(
    folder: Path,
    config: FamilyConfig,
    checkpoint: dict[str, StoredTensor],
    quantization: str,
    name: str,
    version: int,
) -> tuple[GGUFWriter, Mapping[str, NDArray[Any]], list[Weight], list[GGMLQuantizationType]]:
    """Returns a writer with the whole header, the computed tensors, and the weights with their types."""
    config = config.for_checkpoint(checkpoint)
    writer = _describe(folder, config)
    if version > 1:
        add_sampling(writer, folder)
    writer.add_name(name)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{quantization}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)

    computed = config.computed_tensors()
    for tensor_name, values in computed.items():
        writer.add_tensor_info(tensor_name, values.shape, values.dtype, values.nbytes)
    weights = config.map_weights(checkpoint)
    types = [weight.choose_type(GGMLQuantizationType[quantization]) for weight in weights]
    for weight, tensor_type in zip(weights, types, strict=True):
        shape = quant_shape_to_byte_shape(weight.shape, tensor_type)
        writer.add_tensor_info(weight.name, shape, np.dtype(np.uint8), math.prod(shape), tensor_type)
    return writer, computed, weights, types


def _describe(folder: Path, config: FamilyConfig) -> GGUFWriter:
    """Returns a writer that has the model's settings and vocabulary, but no tensors yet."""
    writer = GGUFWriter(None, config.architecture)
    config.add_settings(writer)
    add_vocabulary(writer, folder, config)
    config.add_token_settings(writer, folder)
    return writer


def _write_header(writer: GGUFWriter, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
