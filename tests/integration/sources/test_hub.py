"""Against a hub of our own that speaks the real one's HTTP."""

import shutil

import pytest
from huggingface_hub.utils._runtime import is_xet_available

from layerline.convert.conversion import CONVERTER_VERSION
from layerline.errors import LayerlineError
from layerline.sources.model_reader import read_supplied
from layerline.sources.options import SourceOptions
from layerline.sources.resolve import resolve
from layerline.sources.server.pod import refreshed
from layerline.sources.uri import parse_uri
from support import models
from support.origins import Hub, digest_of, offered, read
from support.range_server import range_server

OLD, NEW, SQUASHED = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path, whole, other, parts, companions):
    folder = tmp_path / "commits"
    files = {
        f"{OLD}/m-Q8_0.gguf": other,
        f"{NEW}/m-Q8_0.gguf": whole,
        f"{NEW}/m.q4_k_m.gguf": other,
        **{f"{NEW}/{name}": data for name, data in companions.items()},
        f"{NEW}/chat_template.jinja": b"template",
        **{f"{NEW}/F16/m-F16{part.name[1:]}": part.read_bytes() for part in parts},
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    with range_server(folder, Hub, token=None, stated=None, refs={"main": NEW, "v1": OLD}) as server:
        # What HF_ENDPOINT sets at import.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


@pytest.mark.parametrize(
    "suffix,content",
    [
        (":Q4_K_M", "other"),
        (":Q8_0", "whole"),
        ("/m-Q8_0.gguf", "whole"),
        ("@v1", "other"),
        (f":q8_0@{OLD}", "other"),
        (":F16", "joined"),
        ("/F16/m-F16-00001-of-00003.gguf", "joined"),
    ],
)
def test_a_public_gguf_is_read_from_the_hub_itself(hub, suffix, content, request):
    with offered(f"hf://org/repo{suffix}") as location:
        assert read(location) == request.getfixturevalue(content) and location.url.startswith(hub.url)


def test_a_projector_that_is_named_is_refused_as_one(hub):
    with pytest.raises(LayerlineError, match="projector"), offered("hf://org/repo/mmproj.gguf"):
        pass


def test_a_mirror_serves_the_model_and_its_template(hub, whole):
    with range_server(hub.folder, Hub, token=None, stated=None, refs=hub.refs, ranges=False) as mirror:
        files = {"chat_template": "hf://org/repo/chat_template.jinja"}
        with offered("hf://org/repo:Q8_0", endpoint=mirror.url + "/", supplied=files) as location:
            assert read(location) == whole and read_supplied(location) == {"chat_template": b"template"}
    assert location.weights == f"{NEW}/m-Q8_0.gguf" and not hub.requests


def test_the_hub_is_told_nothing_of_what_runs_here(hub, monkeypatch):
    # The real one asks the public hub which programs to look for.
    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: "found")
    with offered("hf://org/repo:Q8_0"):
        told = " ".join(value for request in hub.requests for value in request.headers.values())
    assert "hf_hub/" in told and "agent/" not in told and "torch/" not in told


@pytest.mark.parametrize("checked", [False, True])
def test_a_pin_outlives_the_branch(hub, other, checked):
    hub.refs["main"], digest = OLD, digest_of(other) if checked else None
    with offered("hf://org/repo:Q8_0", digest=digest) as first:
        hub.refs["main"] = NEW
        with offered("hf://org/repo:Q8_0", digest=digest, pinned=first.content) as again:
            assert read(first) == read(again) == other


def squash(hub):
    """Leaves one new commit with the files of the latest."""
    (hub.folder / NEW).rename(hub.folder / SQUASHED)
    hub.refs["main"] = SQUASHED


@pytest.mark.parametrize("suffix", [":F16", f":F16@{NEW}"])
def test_a_pin_outlives_a_squash_of_the_history(hub, joined, whole, suffix):
    uri = f"hf://org/repo{suffix}"
    options = {"draft": "hf://org/repo:Q8_0", "template_text": "template"}
    with offered(uri, **options) as first:
        model = resolve(parse_uri(uri), lambda *_: None, SourceOptions(**options))
    squash(hub)
    (hub.folder / SQUASHED / "F16").rename(hub.folder / SQUASHED / "renamed")
    with offered(uri, pinned=first.content, pinned_digest=model.pin[1], **options) as again:
        assert again.revision == first.revision and (read(again), read(again.draft)) == (joined, whole)

    running, problem = refreshed(uri, SourceOptions(**options), model)
    assert problem is None and running.pin == model.pin
    assert all(SQUASHED in file.url for file in running.all_files)


def test_the_users_digest_finds_a_file_after_a_squash(hub, whole):
    with offered("hf://org/repo:Q8_0", digest=digest_of(whole)) as first:
        squash(hub)
        with offered("hf://org/repo:Q8_0", digest=digest_of(whole), pinned=first.content) as again:
            assert again.revision == first.revision and read(again) == whole


@pytest.mark.parametrize("known", [False, True])
def test_other_bytes_are_not_taken_after_a_squash_and_the_commit_is_named(hub, whole, other, known):
    squash(hub)
    (hub.folder / SQUASHED / "m-Q8_0.gguf").write_bytes(other)
    pin = {"pinned": f"{NEW}/m-Q8_0.gguf", "pinned_digest": digest_of(whole) if known else None}
    with pytest.raises(LayerlineError, match=f"no longer has the pinned commit {NEW}") as raised:
        offered("hf://org/repo:Q8_0", **pin).__enter__()
    assert raised.value.reason == "ModelChanged"


def test_a_wrong_digest_is_refused_at_once_and_the_hubs_word_is_not_enough(hub, other):
    for stated in (None, digest_of(other)):
        hub.stated = stated
        with (
            pytest.raises(LayerlineError, match="should be"),
            offered("hf://org/repo:Q8_0", digest=digest_of(other)),
        ):
            pass
        assert (hub.sent > len(other)) is bool(stated)


def test_a_token_reaches_only_the_hub(hub, joined, monkeypatch):
    hub.token = "hush-hf"
    with pytest.raises(LayerlineError, match="needs a token"), offered("hf://org/repo:F16"):
        pass
    monkeypatch.setenv("HF_TOKEN", hub.token + "\n")
    with offered("hf://org/repo:F16") as location:
        assert read(location) == joined and "hush" not in location.model_dump_json()
    assert {r.headers.get("Authorization") for r in hub.requests if r.path.startswith("/cdn")} == {None}


@pytest.mark.parametrize(
    "uri,message",
    [
        ("hf://org/repo", "choose from F16/m-F16-00001-of-00003.gguf, m-Q8_0.gguf, m.q4_k_m.gguf$"),
        ("hf://org/repo:Q5_K_M", "no Q5_K_M; it has F16/"),
        ("hf://org/repo:F16", "lacks the part F16/m-F16-00002-of-00003.gguf"),
        ("hf://org/repo@v9", "no revision v9"),
        ("hf://org/other", "no repository org/other"),
        ("hf://org", "not of the form"),
    ],
)
def test_what_cannot_be_found_is_named(hub, uri, message):
    (hub.folder / NEW / "F16/m-F16-00002-of-00003.gguf").unlink()
    with pytest.raises(LayerlineError, match=message), offered(uri):
        pass


@pytest.fixture(scope="module")
def smol():
    return models.original("135M"), models.converted("135M", "Q8_0").stat().st_size


def test_safetensors_are_converted_once_if_there_is_room(hub, smol, tmp_path, monkeypatch):
    original, expected = smol
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    shutil.rmtree(hub.folder / NEW)
    (hub.folder / NEW).symlink_to(original)
    needed = expected + (original / "model.safetensors").stat().st_size
    with pytest.raises(LayerlineError, match="converting the model takes") as refusal:
        offered("hf://org/repo", disk_limit=needed - 1).__enter__()
    assert refusal.value.reason == "DiskFull" and hub.sent < 10 << 20

    seen = {}
    with offered(
        "hf://org/repo",
        lambda activity, done, total: seen.update({activity: done == total}),
        disk_limit=int(needed * 1.05),
    ) as first:
        assert seen == {"Downloading": True, "Converting": True, "Hashing": True}
        assert abs(first.size - expected) < 100
    with offered("hf://org/repo:Q8_0", lambda *_: pytest.fail("nothing is left to do")) as second:
        assert second.revision == first.revision
    with (
        pytest.raises(LayerlineError, match="convert only to Q8_0, Q4_0, F16"),
        offered("hf://org/repo:Q2_K"),
    ):
        pass


@pytest.mark.parametrize("path", ["/api/", "/org/"])
def test_the_hubs_rate_limit_is_waited_out(hub, whole, pauses, path):
    windows = [9999, 55]
    hub.intercept = lambda h: (
        windows and h.path.startswith(path) and h.answer(429, RateLimit=f'"resolvers";r=0;t={windows.pop()}')
    )
    with offered("hf://org/repo:Q8_0") as location:
        assert read(location) == whole and pauses == [55, 300]


def test_a_token_is_used_once_the_anonymous_allowance_is_spent(hub, whole, pauses, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush")
    hub.intercept = lambda h: h.path.startswith("/org/") and not h.headers["Authorization"] and h.answer(429)
    with offered("hf://org/repo:Q8_0") as location:
        assert read(location) == whole and not pauses


@pytest.mark.parametrize("suffix,content", [(":Q8_0", "whole"), (":F16", "joined")])
def test_shards_turn_to_the_sources_token_at_the_first_429(
    hub, pauses, monkeypatch, request, suffix, content
):
    monkeypatch.setenv("HF_TOKEN", "hush")
    data = request.getfixturevalue(content)
    with offered(f"hf://org/repo{suffix}") as location:
        assert location.url.startswith(hub.url) and "hush" not in location.model_dump_json()
        hub.requests.clear()
        hub.longest_range = 20_000

        def limit(handler):
            if all(request.path.startswith("/cdn/") for request in [*hub.requests[-2:-1], handler]):
                return handler.answer(403)  # Each link expires after one use.
            anonymous = handler.path.startswith("/org/") and not handler.headers["Authorization"]
            return anonymous and hub.sent > 30_000 and handler.answer(429, RateLimit='"resolvers";r=0;t=200')

        hub.intercept = limit
        assert read(location) == data and hub.sent == len(data) and not pauses
    assert {r.path.split("/")[1] for r in hub.requests if "Authorization" in r.headers} == {"org"}

    # Without the source, all that is left is to wait.
    refusals = [429, 429]
    hub.intercept = lambda h: refusals and h.answer(refusals.pop(), RateLimit='"resolvers";r=0;t=200')
    assert read(location) == data and pauses[-1] == 200


def test_without_a_token_a_429_is_not_taken_to_the_source(hub):
    with offered("hf://org/repo:Q8_0") as location:
        assert not location.relay_url


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"id": "a", "siblings": [1]}'])
def test_an_endpoint_that_is_no_hub(hub, body):
    hub.intercept = lambda h: h.answer(200, body)
    with pytest.raises(LayerlineError) as raised, offered("hf://org/repo"):
        pass
    assert raised.value.reason == "SourceUnavailable"


def test_a_pin_of_an_earlier_converter_says_what_to_do(hub, whole, tmp_path):
    (hub.folder / OLD / "model.safetensors").touch()
    kept = tmp_path / f"cache/v1/models/org/repo/{OLD}/F16.v{CONVERTER_VERSION}.gguf"
    kept.parent.mkdir(parents=True)
    kept.write_bytes(whole)
    with (
        pytest.raises(LayerlineError, match="change the URI"),
        offered("hf://org/repo:F16", pinned=f"{OLD}/F16.v0"),
    ):
        pass
    assert not is_xet_available()


def test_a_converted_draft_and_its_safetensors_count_against_the_disk(hub, web, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    (hub.folder / OLD / "model.safetensors").touch()
    for kept in (
        f"cache/v1/models/org/repo/{OLD}/F16.v{CONVERTER_VERSION}.gguf",
        f"downloads/models--org--repo/snapshots/{OLD}/model.safetensors",
    ):
        (tmp_path / kept).parent.mkdir(parents=True)
        (tmp_path / kept).write_bytes(whole)
    options = {"digest": digest_of(whole), "draft": "hf://org/repo:F16@v1"}
    with pytest.raises(LayerlineError, match="downloading the model takes"):
        offered(f"{web.url}/m.gguf", disk_limit=3 * len(whole) - 1, **options).__enter__()
    with offered(f"{web.url}/m.gguf", disk_limit=3 * len(whole), **options) as location:
        assert read(location) == read(location.draft) == whole
