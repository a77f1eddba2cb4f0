import pytest

from layerline_coordinator.serving.model import open_model
from support.family_runs import Family
from support.runtime import served_file
from support.shard_forks import shard_forks
from support.tiny_families import tiny_gguf


@pytest.fixture(scope="session")
def fork():
    """Starts one more shard process at each call."""
    with shard_forks() as fork:
        yield fork


@pytest.fixture(scope="session")
def forked_shards(fork):
    """Addresses of three such shards, for tests that leave them alive."""
    return [fork().address for _ in range(3)]


@pytest.fixture(scope="module")
def open_tokenizers():
    """Keeps the tokenizers' processes alive, so that the families' coordinators share them."""
    return set()


@pytest.fixture
def family(request, open_tokenizers):
    """The tiny model of the family that the test is parametrised with."""
    path = tiny_gguf(request.param)
    with served_file(path) as location:
        open_tokenizers.add(open_model(location).tokenizer)
        yield Family(path, location)
