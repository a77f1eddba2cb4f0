"""What tests need from outside the repository, and what happens when it is not there."""

import os
import shutil
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("LAYERLINE_TEST_CACHE", Path.home() / ".cache/layerline"))
LLAMA_CPP_SOURCE = Path(os.environ.get("LAYERLINE_LLAMA_CPP", CACHE / "llama.cpp-f5e6915"))
LLAMA_CPP_MODELS = LLAMA_CPP_SOURCE / "models"


def missing(what):
    """Skips on a contributor's machine. CI installs everything, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def _judge(program, maker):
    path = shutil.which(program, path=f"{CACHE / 'judge/bin'}{os.pathsep}{os.environ['PATH']}")
    return path or missing(f"{maker}'s {program}")


def llama_cpp(program):
    return _judge(program, "llama.cpp")


def new_llama_cpp(program):
    """A program built from llama.cpp's source tree, which knows more than conda-forge's does."""
    path = LLAMA_CPP_SOURCE / "build/bin" / program
    return (
        path
        if path.exists()
        else missing(f"{program} from llama.cpp's source, which `make test-long` builds")
    )


def prometheus(program):
    return _judge(program, "Prometheus")


def public_data(folder):
    """llama.cpp's tokenizer cases and publishers' chat templates, which are not kept in this repository."""
    root = os.environ.get("LAYERLINE_TESTDATA")
    if not root:
        pytest.skip("LAYERLINE_TESTDATA does not name a folder with vocab/ and templates/")
    return Path(root) / folder


def llama_cpp_models():
    """The folder of llama.cpp's source with its vocabularies and `templates/`."""
    return (
        LLAMA_CPP_MODELS
        if LLAMA_CPP_MODELS.is_dir()
        else missing("llama.cpp's source in LAYERLINE_LLAMA_CPP")
    )


def client_program(client, program):
    """Finds it in the environment that `make` builds for a client whose dependencies clash with ours."""
    folder = CACHE / "clients" / client
    return folder / "bin" / program if (folder / ".installed").exists() else missing(f"the {client} client")


def long(*values):
    """Returns parameters that only `-m long` runs."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]
