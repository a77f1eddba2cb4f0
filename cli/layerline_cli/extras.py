"""Says which optional dependencies a command needs, before it fails to import them."""

from importlib.util import find_spec

from layerline.errors import LayerlineError


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise LayerlineError(
            "NotInstalled", f"this needs {module}: install layerline with its [{extra}] extra"
        )
