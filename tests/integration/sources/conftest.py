import logging
import os
import shutil
import socket

import gguf
import numpy as np
import pytest

from support.origins import seaweedfs, split
from support.range_server import range_server
from support.tiny import write_tiny_model


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, caplog):
    """No test sees the user's own logins or caches, or logs a secret (all start hush)."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "HF_TOKEN"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    caplog.set_level(logging.INFO)
    yield
    assert [record for record in caplog.get_records("call") if "hush" in record.getMessage()] == []


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    """A hub, a bucket and a registry each have a default host, which no test may reach by mistake."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"the test tried to reach {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("layerline.sources.http_client.remote_file.sleep", taken.append)
    return taken


@pytest.fixture(scope="session")
def whole(tiny_model):
    return tiny_model.read_bytes()


@pytest.fixture(scope="session")
def other(tmp_path_factory, whole):
    """Other weights, in a file of the same size."""
    path = write_tiny_model(tmp_path_factory.mktemp("other") / "tiny.gguf", layers=6, context=4096, seed=1)
    assert path.stat().st_size == len(whole)
    return path.read_bytes()


@pytest.fixture(scope="session")
def parts(tmp_path_factory, tiny_model):
    paths = split(tiny_model, tmp_path_factory.mktemp("parts"), 20)
    assert len(paths) == 3
    return paths


@pytest.fixture(scope="session")
def joined(parts):
    return b"".join(part.read_bytes() for part in parts)


@pytest.fixture(scope="session")
def projector(tmp_path_factory):
    """A vision projector, with the keys that llama.cpp's converter gives one."""
    path = tmp_path_factory.mktemp("projector") / "mmproj.gguf"
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_tensor("mm.0.weight", np.ones((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.fixture
def companions(projector, other):
    """The files that publishers put beside a model, by name."""
    names = ("mmproj-m-Q8_0.gguf", "m.MMPROJ-F16.gguf", "mmproj.gguf")
    return dict.fromkeys(names, projector) | {"mtp-m-Q8_0.gguf": other, "dflash-m-Q8_0.gguf": other}


@pytest.fixture
def site(tmp_path, whole, parts):
    """A folder with m.gguf, and the same in three parts."""
    folder = shutil.copytree(parts[0].parent, tmp_path / "site")
    (folder / "m.gguf").write_bytes(whole)
    return folder


@pytest.fixture
def web(site):
    with range_server(site) as server:
        yield server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as client:
        yield client
