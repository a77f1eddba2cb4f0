"""Reads and checks a GGUF's settings and tensors, and refuses the file if any is left unread.

A key or a tensor is thus supported exactly when an architecture asks for it, and none is ignored by
oversight.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from layerline.errors import LayerlineError
from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.tensor_types import check_type

Choice = TypeVar("Choice")
Part = TypeVar("Part")

# These describe the file, its vocabulary, its projector or who made it.
_DESCRIPTIVE_PREFIXES = (
    "general.",
    "clip.",
    "tokenizer.",
    "split.",
    "quantize.",
    "imatrix.",
    "mradermacher.",
    "unsloth.",
)
_DESCRIPTIVE_KEYS = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
# Converters write some features that a model lacks as keys with these values.
_SWITCHED_OFF: dict[str, object] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
# Some files also describe, or hold, encoders of images and sound. Text does not pass through those.
_ENCODER_KEYS = ("vision.", "audio.", "mm.")
_ENCODER_TENSORS = ("v.", "a.", "mm.")
_MAX_COUNT = (1 << 31) - 1
_LEAST_AMOUNT, _MAX_AMOUNT = 1e-30, 1e30


def invalid(message: str) -> LayerlineError:
    return LayerlineError("InvalidModel", message)


def ollama_format_error(name: str) -> LayerlineError:
    return unsupported(
        f"this {name} file is in Ollama's own form, whose settings are partly in Ollama's code; "
        "use one from llama.cpp's converter, such as ggml-org's on Hugging Face"
    )


def unsupported(message: str) -> LayerlineError:
    return LayerlineError("UnsupportedModel", message)


class MetadataReader:
    """Hands out a header's keys and tensors, and keeps track of those that nobody has asked for.

    Keys are given without the architecture's prefix. A key with no default is required.
    """

    def __init__(self, header: Header, name: str) -> None:
        self.name = name
        self.tensors = header.tensors
        self._metadata = header.metadata
        self._unread_keys = {
            key: None for key in header.metadata if not key.startswith(_DESCRIPTIVE_PREFIXES)
        }
        self._unread_tensors = dict.fromkeys(header.tensors)
        self._damage: str | None = None
        for key in _DESCRIPTIVE_KEYS:
            self.value(key)
        self.ignore_keys(*_ENCODER_KEYS)
        self.ignore_tensors(_ENCODER_TENSORS)

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self._metadata

    def value(self, key: str, default: object = None) -> Any:
        """Returns a key's value unchecked, and marks the key as read."""
        self._unread_keys.pop(f"{self.name}.{key}", None)
        value = self._metadata.get(f"{self.name}.{key}", default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        """Returns a whole number from `least` to `most`."""
        return self._checked_count(key, self.value(key, default), least, most)

    def counts(
        self, key: str, length: int, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT
    ) -> list[int]:
        """Returns `length` such numbers, from a key that has either that many or one for all."""
        value = self.value(key, default)
        values = value if isinstance(value, list) and len(value) == length else [value] * length
        return [self._checked_count(key, item, least, most) for item in values]

    def _checked_count(self, key: str, value: object, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise invalid(
                f"{self.name}.{key} must be a whole number from {least} to {most:,}, not {value!r:.60}"
            )
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        """Returns a positive number.

        Converters write 0 for "not set", so a 0 is taken that way where `default` is 0 or 1.
        """
        value = self.value(key, default)
        if value == 0 and default in (0, 1):
            return default
        if type(value) not in (int, float) or not _LEAST_AMOUNT < value < _MAX_AMOUNT:
            raise invalid(f"{self.name}.{key} must be a positive number, not {value!r:.60}")
        return float(value)

    def one_of(self, key: str, default: Choice, *others: Choice) -> Choice:
        """Returns a value that must be `default` or one of `others`."""
        value: Choice = self.value(key, default)
        if value not in (default, *others):
            raise unsupported(f"{self.name}.{key} = {value!r:.60} is not supported")
        return value

    def tensor(self, name: str, *shape: int, integers: bool = False) -> TensorInfo:
        """Returns a tensor that must have this shape, and hold weights or else `integers`.

        If it is missing or misshapen, this returns a stand-in and `refuse_unread` reports the fault, since an
        unknown key or tensor may be its cause.
        """
        self._unread_tensors.pop(name, None)
        tensor = self.tensors.get(name)
        if tensor is not None and tensor.shape == shape:
            if not integers:
                check_type(tensor)
            elif tensor.type.name != "I32":
                raise unsupported(f"tensor {name} has type {tensor.type.name}, not I32")
            return tensor
        fault = "is missing" if tensor is None else f"has shape {tensor.shape}, not {shape}"
        self._damage = self._damage or f"tensor {name} {fault}"
        return TensorInfo(name, shape, TensorType.F32, 0)

    def optional(self, name: str, *shape: int) -> TensorInfo | None:
        return self.tensor(name, *shape) if name in self.tensors else None

    def if_sound(self, read: Callable[[], Part]) -> Part | None:
        """Returns what `read` does, or None if it meets a fault, for a part that the model can do without."""
        earlier, self._damage = self._damage, None
        try:
            part = read()
            return None if self._damage else part
        except LayerlineError:
            return None
        finally:
            self._damage = earlier

    def ignore_tensors(self, prefixes: tuple[str, ...]) -> None:
        """Allows the tensors with these prefixes, which must have no part in the logits."""
        self._unread_tensors = {name: None for name in self._unread_tensors if not name.startswith(prefixes)}

    def ignore_keys(self, *prefixes: str) -> None:
        whole = tuple(f"{self.name}.{prefix}" for prefix in prefixes)
        self._unread_keys = {key: None for key in self._unread_keys if not key.startswith(whole)}

    def refuse_unread(self) -> None:
        """Raises if a key or a tensor was never asked for, or if one that was asked for is faulty."""
        for key, value in _SWITCHED_OFF.items():
            if f"{self.name}.{key}" in self._unread_keys:
                self.one_of(key, value)
        for key in self._unread_keys:
            raise unsupported(
                f"the key {key!r:.100} is not supported for {self.name}, and may change its output"
            )
        for name in self._unread_tensors:
            raise unsupported(f"tensor {name!r:.100} is not part of the supported {self.name} architecture")
        if self._damage:
            raise invalid(self._damage)
