"""Writes a GGUF of seeded random weights, as quantised blocks and a tensor at a time."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from layerline.models.gguf_header import read_header

# So that the last token, not the layers' common drift, picks the experts, and streams differ.
LAYER_GAIN = 0.3
# The root mean square of a random scale times a random code.
_SPREAD = {Type.Q4_K: 168, Type.Q6_K: 1367}


def random_blocks(rng, kind, shape, deviation):
    """Random codes and scales, whose values have a mean of zero. Quantising floats would take minutes."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count, factor = np.prod(shape) // values, deviation / _SPREAD[kind]
    blocks = rng.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
    if kind == Type.Q4_K:
        # Each minimum equals its scale, and counts for half of the codes' range.
        blocks[:, :4] = np.float16([factor, 7.5 * factor]).view(np.uint8)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11
    else:
        blocks[:, -2:] = np.float16([factor]).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


class RandomModel:
    """Collects a model's tensors, and makes their values only as it writes them.

    It takes the tokenizer of the GGUF `vocabulary_of`, with made-up words after its own up to `vocabulary`.
    """

    def __init__(self, path, architecture, vocabulary_of, vocabulary=0):
        self.writer, self._rng, self._makers = (
            gguf.GGUFWriter(path, architecture),
            np.random.default_rng(0),
            [],
        )
        self.writer.add_name(path.stem)
        with vocabulary_of.open("rb") as file:
            metadata = dict(read_header(file, vocabulary_of.stat().st_size).metadata)
        words = [f"word{token}" for token in range(len(metadata["tokenizer.ggml.tokens"]), vocabulary)]
        metadata["tokenizer.ggml.tokens"] += words
        metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * len(words)
        self.vocabulary = len(metadata["tokenizer.ggml.tokens"])
        for key, value in metadata.items():
            if key.startswith("tokenizer."):
                kind = (
                    gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
                )
                self.writer.add_key_value(key, value, kind)

    def floats(self, name, values, dtype=np.float32):
        values = np.asarray(values, dtype)
        self.writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        self._makers.append(lambda: values)

    def norm(self, name, width, gain=1.0):
        self.floats(f"{name}.weight", np.full(width, gain))

    def float_matrix(self, name, *shape, dtype=np.float32):
        self.floats(f"{name}.weight", self._rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5, dtype)

    def matrix(self, name, kind, *shape, gain=1.0, zero_rows=0):
        """Adds a quantised matrix, whose products are about `gain` times as large as its inputs."""
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        self.writer.add_tensor_info(f"{name}.weight", stored, np.uint8, int(np.prod(stored)), kind)

        def make():
            rows = random_blocks(self._rng, kind, shape, gain / shape[-1] ** 0.5)
            rows[:zero_rows] = 0
            return rows

        self._makers.append(make)

    def write(self):
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_ti_data_to_file()
        for make in self._makers:
            self.writer.write_tensor_data(make())
        self.writer.close()
