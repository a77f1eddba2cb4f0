"""Damage to anything in the source's cache costs time, and never reaches a shard."""

import contextlib
import hashlib
import os
import random
import shutil

import pytest

from layerline.errors import LayerlineError
from layerline.sources.disk.local_file import OpenFile
from layerline.sources.model_reader import read_model_header
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetcher import WeightFetcher
from support.caching import BytesBackend
from support.checkpoints import CASES, save_case, save_sentencepiece
from support.origins import Hub, digest_of, offered, read
from support.processes import eventually
from support.range_server import range_server

COMMIT = "c" * 40


class HonestHub(Hub):
    """Names each file as the real hub does: weights by their SHA-256, and the rest by Git's hash."""

    def answer(self, status, *body, **headers):
        if "X_Linked_Etag" in headers:
            data = (self.server.folder / COMMIT / self.path.rpartition("/")[2]).read_bytes()
            is_large = self.path.endswith(".safetensors")
            hashed = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0%s" % (len(data), data))
            headers["X_Linked_Etag"] = hashed.hexdigest()
        return super().answer(status, *body, **headers)


class Cached:
    """A model that the source has had to make or to copy."""

    def __init__(self, uri, origin, cache, **options):
        self.uri, self.origin, self.cache, self.options = uri, origin, cache, options
        with self.offered() as location:
            self.sound, self.revision = read(location), location.revision
        (self.path,) = [*cache.glob("v1/models/**/*.gguf"), *cache.glob("v1/downloads/*/*")]

    def offered(self, progress=lambda *_: None):
        return offered(self.uri, progress, **self.options)

    def start(self):
        """Checks what a new source serves, and returns what it had to do for that."""
        activities = set()
        with self.offered(lambda activity, *_: activities.add(activity)) as location:
            assert read(location) == self.sound and location.revision == self.revision
        return activities

    def as_stored_by_6327d47(self, *, noted):
        """That release kept no checksums, and only a note of the digest under the file's stamp."""
        shutil.rmtree(self.cache / "v1/checksums", ignore_errors=True)
        shutil.rmtree(self.cache / "v1/digests", ignore_errors=True)
        if noted:
            self.note_digest()

    def note_digest(self):
        info = self.path.stat()
        stamp = f"{info.st_dev}-{info.st_ino}-{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}"
        (self.cache / "v1/digests").mkdir(exist_ok=True)
        (self.cache / "v1/digests" / stamp).write_text(digest_of(self.path.read_bytes()) + "\n")


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commits")
    save_case(folder / COMMIT, next(iter(CASES)), intermediate_size=1024)
    save_sentencepiece(folder / COMMIT)
    return folder


@pytest.fixture
def conversion(commits, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with range_server(commits, HonestHub, token=None, stated=None, refs={"main": COMMIT}) as hub:
        yield Cached("hf://org/repo:F16", hub, tmp_path / "cache", endpoint=hub.url)


@pytest.fixture
def download(site, tmp_path):
    with range_server(site, ranges=False) as web:
        yield Cached(f"{web.url}/m.gguf", web, tmp_path / "cache")


@pytest.fixture
def checked_download(web, whole, tmp_path):
    return Cached(f"{web.url}/m.gguf", web, tmp_path / "cache", digest=digest_of(whole))


@pytest.fixture(params=["conversion", "download", "checked_download"])
def cached(request):
    return request.getfixturevalue(request.param)


def overwrite(path, offset, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero(path):
    overwrite(path, path.stat().st_size - (128 << 10), bytes(100 << 10))


def flip(path, offset=None):
    offset = path.stat().st_size - 99 if offset is None else offset
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def test_a_damaged_file_is_made_again_and_a_sound_one_is_not_read(cached):
    rng = random.Random(1)
    flips = [lambda path: flip(path, rng.randrange(len(cached.sound)))] * 3
    for damage in [zero, cut, lambda path: path.write_bytes(b""), lambda path: flip(path, 0), *flips]:
        damage(cached.path)
        assert cached.start() & {"Converting", "Downloading"}
        assert cached.start() == set()


def test_damaged_checksums_and_notes_cost_only_time(cached):
    cached.path.touch()
    assert cached.start() == {"Hashing"}
    for kind in ("digests", "checksums"):
        for note in filter(os.path.isfile, cached.cache.glob(f"v1/{kind}/**/*")):
            note.write_bytes(b"\xff\0\n")
        assert cached.start()


@pytest.mark.parametrize("is_silent", [False, True])
def test_damage_under_a_running_source_reaches_no_reader_and_is_mended(cached, is_silent, monkeypatch):
    def read_or_nothing():
        try:
            return read(location)
        except LayerlineError as error:
            assert error.reason == "SourceUnavailable"

    if is_silent:  # as when a disk rots, which changes none of a file's times
        monkeypatch.setattr(OpenFile, "read_stamp", lambda _: "0-0-0-0-0")
        cached.path.unlink()
        cached.start()
    with cached.offered() as location:
        flip(cached.path)
        assert eventually(read_or_nothing) == cached.sound
    assert cached.start() == set()


@pytest.mark.parametrize("noted", [True, False])
def test_what_6327d47_stored_opens_as_it_is(cached, noted, tmp_path):
    cached.as_stored_by_6327d47(noted=noted)
    if not noted:
        shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    assert cached.start() == {"Hashing"}
    assert cached.start() == set()


@pytest.mark.parametrize("damage,noted", [(flip, True), (zero, False), (cut, False), (cut, True)])
def test_damage_to_what_6327d47_stored_is_noticed(cached, damage, noted, tmp_path):
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    cached.as_stored_by_6327d47(noted=noted)
    damage(cached.path)
    if damage is not cut:
        cached.note_digest()  # That release has since served the damaged file.
    cached.start()


def test_an_old_conversion_that_nothing_vouches_for_is_made_again_from_kept_safetensors(conversion):
    conversion.as_stored_by_6327d47(noted=False)
    flip(conversion.path)
    assert conversion.start() == {"Hashing", "Converting"}


@pytest.mark.parametrize("name,damage", [("model.safetensors", zero), ("tokenizer.json", cut)])
def test_damaged_inputs_are_fetched_again_before_they_are_converted(conversion, name, damage, tmp_path):
    (kept,) = (tmp_path / "hub").glob(f"*/snapshots/*/{name}")
    damage(kept)
    conversion.path.unlink()
    conversion.origin.requests.clear()
    conversion.start()
    fetched = {r.path.partition("?")[0] for r in conversion.origin.requests if r.path.startswith("/cdn")}
    assert fetched == {f"/cdn/{COMMIT}/{name}"}


def test_a_damaged_unfinished_download_is_not_continued(site, whole, tmp_path):
    def interrupt(_, done, __):
        if done > 1000:
            raise KeyboardInterrupt

    with range_server(site, ranges=False) as web:
        with pytest.raises(KeyboardInterrupt), offered(f"{web.url}/m.gguf", interrupt):
            pass
        (unfinished,) = (tmp_path / "cache").glob("v1/downloads/*/*.partial")
        flip(unfinished)
        with offered(f"{web.url}/m.gguf") as location:
            assert read(location) == whole


def test_a_shard_does_not_trust_what_it_cached_from_a_damaged_conversion(conversion, tmp_path):
    def load(location):
        weights = WeightFetcher(location, BytesBackend(), cache=disk)
        tensors = read_model_header(location, vocabulary=False).tensors.values()
        weights.reserve(tensors)
        return [b"".join(rows.tobytes() for rows in weights.rows(tensor)) for tensor in tensors]

    zero(damaged := shutil.copy(conversion.path, tmp_path / "damaged.gguf"))
    with offered(damaged) as unchecked, conversion.offered() as location:
        with contextlib.closing(disk := DiskCache(tmp_path / "blank")):
            expected = load(location)
        with contextlib.closing(disk := DiskCache(tmp_path / "used")):
            # 6327d47 served a damaged conversion under the sound one's name.
            assert load(unchecked.model_copy(update={"content": location.content})) != expected
            assert load(location) == expected
