"""The sampling parameters that a model's file recommends, in its `general.sampling.*` keys."""

import logging
from collections.abc import Mapping
from typing import Any

_log = logging.getLogger(__name__)
_PREFIX = "general.sampling."
# Each key maps to the parameter of a request, and the range that a request may give it.
_PARAMETERS = {
    "temp": ("temperature", 0, 100),
    "top_k": ("top_k", -1, 1 << 32),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repetition_penalty", 0.01, 100),
}
_UNSUPPORTED = ("mirostat", "xtc_probability", "sequence")


def read_sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, float]:
    """Returns the defaults under a request's names. They are only advice, so a bad one is just logged."""
    defaults: dict[str, float] = {}
    for key, (name, least, most) in _PARAMETERS.items():
        value = metadata.get(_PREFIX + key)
        if isinstance(value, int | float) and least <= value <= most:
            # The file has float32, whose 0.6 would not draw the same tokens as a request's.
            defaults[name] = int(value) if name == "top_k" else float(f"{value:.6g}")
        elif value is not None:
            _log.warning("%s%s is ignored: it is not a number from %s to %s", _PREFIX, key, least, most)
    if str(metadata.get(f"{_PREFIX}penalty_last_n")) == "0":  # This is how llama.cpp turns the penalty off.
        defaults.pop("repetition_penalty", None)
    for key in _UNSUPPORTED:
        if str(metadata.get(_PREFIX + key, "")) not in ("", "0", "0.0"):
            _log.warning("%s%s is ignored: it is not supported", _PREFIX, key)
    return defaults
