import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# Tests run side by side, where a thread that spins while it waits takes its core from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("LLAMA_ARG_THREADS", "1")
# Asking torch for a GPU would import it, which most tests do without.
if version("torch").endswith("+cpu") or not any(
    Path("/dev", gpu).exists() for gpu in ("nvidiactl", "kfd", "dxg")
):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the modules and the list of tests, which took a tenth of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache of conversions and digests."""
    os.environ["LAYERLINE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def collector(monkeypatch):
    from support.collector import collecting

    with collecting() as collector:
        for name, value in collector.environment.items():
            monkeypatch.setenv(name, value)
        yield collector
