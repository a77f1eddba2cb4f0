import pytest

from support.processes import shard_processes
from support.tiny import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf", layers=6, context=4096)


@pytest.fixture(scope="session")
def shards():
    """Addresses of three shard processes, for tests that leave them alive."""
    with shard_processes(3) as started:
        yield [address for _, address in started]
