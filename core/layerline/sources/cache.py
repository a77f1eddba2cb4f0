"""Where converted models and digests are kept between runs."""

import os
from pathlib import Path

_LAYOUT_VERSION = "v1"


def cache_folder(kind: str) -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerline"
    return Path(os.environ.get("LAYERLINE_CACHE_DIR") or base) / _LAYOUT_VERSION / kind
