"""Carries the sampling parameters of generation_config.json over to `general.sampling.*`."""

from pathlib import Path

from gguf import GGUFWriter
from pydantic import ConfigDict

from layerline.convert.json_files import read_optional_json
from layerline.record import Record

# This maps names in the file to keys. Where two have one key, the later wins, as in llama.cpp's converter.
_AMOUNTS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    **{name: name for name in ("top_p", "min_p", "penalty_repeat", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat_tau", "mirostat_eta")},
}
_COUNTS = ("top_k", "penalty_last_n", "mirostat")


class _GenerationConfig(Record):
    """generation_config.json with any values, since unusable advice is no reason to refuse a model."""

    model_config = ConfigDict(extra="allow")


def read_sampling(folder: Path) -> dict[str, float]:
    """Returns the values by their keys' last parts. A count is an int, and any other a float."""
    given = read_optional_json(folder / "generation_config.json", _GenerationConfig).model_extra or {}
    numbers = {
        name: value for name, value in given.items() if type(value) in (int, float) and abs(value) < 1 << 31
    }
    amounts = {key: float(numbers[name]) for name, key in _AMOUNTS.items() if name in numbers}
    return amounts | {name: int(numbers[name]) for name in _COUNTS if name in numbers}


def add_sampling(writer: GGUFWriter, folder: Path) -> None:
    for key, value in read_sampling(folder).items():
        if isinstance(value, int):
            writer.add_int32(f"general.sampling.{key}", value)
        else:
            writer.add_float32(f"general.sampling.{key}", value)
