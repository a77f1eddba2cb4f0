"""How many requests the headers of a model in many parts take, and that they are made together."""

import threading

import gguf
import numpy as np
import pytest

from layerline.sources.concurrency import AT_ONCE
from layerline.sources.http_client.remote_file import open_remote
from layerline.sources.split_gguf import read_own_header
from support.origins import Hub, digest_of, offered, read, split
from support.range_server import range_server

COMMIT = "c" * 40


@pytest.mark.parametrize(("weights", "most"), [(0, 2), (1 << 10, 30), (40 << 30, 5)])
def test_a_long_header_takes_few_requests_whatever_follows_it(tmp_path, weights, most):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_token_list([f"{number:040}" for number in range(50_000)])
    if weights:
        writer.add_tensor_info("w", (weights // 4,), np.dtype(np.float32), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(writer.ggml_pad(file.tell(), 32) + weights)
    with range_server(tmp_path) as web:
        remote = open_remote("m.gguf", f"{web.url}/m.gguf")
        assert len(read_own_header(remote).tensors) == bool(weights)
    # A request for one byte follows each range, to check the file's version.
    assert 0 < sum(request.headers["Range"] != "bytes=0-0" for request in web.requests) <= most


@pytest.fixture(scope="module")
def many(tmp_path_factory, tiny_model):
    parts = split(tiny_model, tmp_path_factory.mktemp("many") / COMMIT / "UD-IQ2_XXS", 2, "m-UD-IQ2_XXS")
    assert len(parts) > 3 * AT_ONCE
    return parts


def meeting(parts, wanted):
    """Holds the wanted requests for some of the parts until all of those have come, or refuses them."""
    waiting, barrier = {part.name for part in parts[1:AT_ONCE]}, threading.Barrier(AT_ONCE - 1, timeout=20)

    def intercept(handler):
        name = handler.path.rpartition("/")[2]
        if name in waiting and wanted(handler.headers["Range"]):
            waiting.remove(name)
            try:
                barrier.wait()
            except threading.BrokenBarrierError:
                return handler.answer(403)
        return False

    return intercept, waiting


@pytest.mark.parametrize("probes", [True, False])
def test_parts_are_opened_and_read_together(many, probes):
    intercept, waiting = meeting(many, lambda asked: (asked == "bytes=0-0") == probes)
    with (
        range_server(many[0].parent, intercept=intercept) as web,
        offered(f"{web.url}/{many[0].name}") as found,
    ):
        assert not waiting and read(found) == b"".join(part.read_bytes() for part in many)


def test_a_hub_is_asked_once_for_each_further_part(many):
    settings = {"token": None, "stated": None, "refs": {"main": COMMIT}}
    with (
        range_server(many[0].parents[2], Hub, **settings) as hub,
        offered("hf://org/repo:UD-IQ2_XXS", endpoint=hub.url) as found,
    ):
        asked = [r.path.rpartition("/")[2] for r in hub.requests if r.path.startswith("/org/")]
        assert sorted(name for name in asked if name != many[0].name) == [part.name for part in many[1:]]
        assert read(found) == b"".join(part.read_bytes() for part in many)


def test_parts_on_a_disk_are_hashed_under_one_count_of_bytes(many):
    seen, digests = [], [digest_of(part.read_bytes()) for part in many]
    with offered(many[0], lambda _, done, total: seen.append((done, total))) as found:
        assert found.content == digest_of("".join(f"{digest[7:]}\n" for digest in digests).encode())
    assert seen == sorted(set(seen)) and seen[-1] == (found.size, found.size)
