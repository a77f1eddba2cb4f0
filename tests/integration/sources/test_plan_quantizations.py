"""`layerline plan` on sparse files of Kimi K2's shape: its speed, and the quantisation that it names."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from layerline.errors import LayerlineError
from layerline.models.ggml_types import TensorType
from layerline.sources.disk.local_file import read_file_header
from layerline_cli.app import app
from support.origins import S3_KEY, S3_SECRET, Hub, TokenRegistry, digest_of, secret
from support.published_shapes import deepseek_v41_flash, kimi_k2, quantised, write_hollow
from support.range_server import range_server
from support.tiny import write_tiny_model

COMMIT = "c" * 40
# Their sizes are 1,016, 545, 419, 322 and 322 GiB. The last two differ only in the head.
TYPES = {
    "Q8_0": ("Q8_0", {}),
    "Q4_K_M": ("Q4_K", {}),
    "Q3_K_M": ("Q3_K", {}),
    "UD-Q2_K_XL": ("Q2_K", {}),
    "Q2_K": ("Q2_K", {"output": "Q4_K"}),
}


def first_part(label):
    return f"{label}/K2-{label}-00001-of-00003.gguf"


def plan(model, *shards, flags=()):
    arguments = ["plan", str(model), *(f"--shard={shard}" for shard in shards), *map(str, flags), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def advice(model, *shards, flags=()):
    with pytest.raises(LayerlineError, match=r"^the model does not fit") as raised:
        plan(model, *shards, flags=flags)
    return str(raised.value)


def named(message):
    return re.search(r"The largest quantisation that fits is (\S+),", message)[1]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / COMMIT
    for label, (kind, finer) in TYPES.items():
        write_hollow(folder / label / f"K2-{label}.gguf", quantised(kimi_k2(), kind, **finer), parts=3)
    write_hollow(folder / "Other-Q4_0.gguf", quantised(kimi_k2(), "Q2_K", "F16"))
    return folder


@pytest.fixture
def hub(repository):
    settings = {"token": None, "stated": digest_of(b""), "refs": {"main": COMMIT, "v1": COMMIT}}
    with range_server(repository.parent, Hub, **settings) as server:
        yield server


def test_the_speed_counts_only_the_experts_that_a_token_uses(repository):
    # K2 has 32.9 billion active parameters of 1,026, of which 1.2 are the embedding and 1.2 the head.
    model, active, stored = repository / "Q8_0", 31.7e9, 1023.7e9
    by_memory = plan(model, "2Ti,cores=100000,bandwidth=50G")["speed"]
    assert by_memory["decode_tokens_per_second"] == pytest.approx(50e9 / (active * 8.5 / 8), rel=0.03)
    # A step of 256 tokens reads nearly every expert.
    assert by_memory["prefill_tokens_per_second"] == pytest.approx(256 * 50e9 / (stored * 8.5 / 8), rel=0.03)
    by_cores = plan(model, "2Ti,cores=4,bandwidth=1P")["speed"]
    assert by_cores["prefill_tokens_per_second"] == pytest.approx(4 * 80e9 / (active - 1.2e9), rel=0.03)
    assert not by_cores["probed"]


def test_more_stages_speed_up_prefill_and_more_ranks_decoding_too(repository):
    def rates(count, *flags):
        speed = plan(repository / "Q8_0", *["2Ti,cores=8"] * count, flags=flags)["speed"]
        return speed["decode_tokens_per_second"], speed["prefill_tokens_per_second"]

    decode, prefill = rates(1)
    # The 16 steps of the prompt take 19 turns to pass four stages.
    assert rates(4) == (pytest.approx(decode, rel=0.01), pytest.approx(prefill * 4 * 16 / 19, rel=0.06))
    assert rates(2, "--tensor-parallel", 2) == pytest.approx((2 * decode, 2 * prefill), rel=0.08)


def test_a_described_gpu_keeps_experts_in_its_hosts_memory_unless_that_is_its_own(repository):
    discrete = plan(repository / "Q2_K", "384Gi,cores=16,gpu=24Gi")
    (shard,) = discrete["shards"]
    assert len(shard["host_experts"]) > 55 and 300 << 30 < shard["memory"]["host"] < 384 << 30
    assert shard["memory"]["total"] < 24 << 30 and discrete["step_tokens"] > 256
    (shard,) = plan(repository / "Q2_K", "384Gi,gpu=shared")["shards"]
    assert not shard["host_experts"] and 320 << 30 < shard["memory"]["total"] < 384 << 30
    assert "UD-Q2_K_XL" in named(advice(repository / "Q8_0", "384Gi,gpu=24Gi"))


@pytest.mark.parametrize(
    "shard",
    [
        "1Gi,",
        "1Gi,cpu=2",
        "1Gi,cores=0",
        "1Gi,cores=x",
        "1Gi,cores=1,cores=2",
        "1Gi,bandwidth=0",
        "1Gi,gpu-bandwidth=1T",
        "1Gi,gpu=1Gi,gpu-bandwidth=0",
    ],
)
def test_a_shard_that_is_badly_described_is_refused(shard):
    with pytest.raises(LayerlineError, match="is not a shard such as"):
        plan("m.gguf", shard)


@pytest.mark.parametrize(("count", "label"), [(6, "UD-Q2_K_XL"), (8, "Q3_K_M"), (10, "Q4_K_M")])
def test_a_hubs_largest_quantisation_that_fits_is_named_from_headers_alone(hub, count, label):
    shards, flags = ["64Gi"] * count, ["--endpoint", hub.url]
    found = named(advice("hf://org/repo:Q8_0@v1", *shards, flags=flags))
    assert found == f"hf://org/repo/{first_part(label)}@v1"
    assert {r.path.split("/")[3] for r in hub.requests if r.path.startswith("/cdn/")} == {"Q8_0", label}
    assert hub.sent < 1 << 20
    assert plan(found, *shards, flags=flags)["context"] >= 4096


def test_a_file_that_is_small_enough_but_not_in_whole_layers_is_not_named(repository):
    shards = ["21Gi"] * 22  # That is room for 450 GiB, but for only two layers of Q3_K on each.
    assert "does not fit" in advice(repository / "Q3_K_M", *shards)
    assert named(advice(repository / "Q8_0", *shards)) == str(repository / first_part("UD-Q2_K_XL"))


def test_the_memory_that_many_shards_lack_is_given_for_each(repository):
    more = float(
        re.search(r"fit with (\S+) GiB more on each shard", advice(repository / "Q8_0", *["64Gi"] * 6))[1]
    )
    assert plan(repository / "Q8_0", *[f"{64 + more:.1f}Gi"] * 6)["context"] >= 4096
    advice(repository / "Q8_0", *[f"{64 + 0.97 * more:.1f}Gi"] * 6)


def test_it_says_when_none_fits_or_none_is_to_be_found(repository, hub):
    message = advice("hf://org/repo:Q8_0", "64Gi", flags=["--endpoint", hub.url])
    assert (
        f"No smaller quantisation beside it fits; the smallest is hf://org/repo/{first_part('Q2_K')}"
        in message
    )
    assert {r.path.split("/")[3] for r in hub.requests if r.path.startswith("/cdn/")} == {"Q8_0"}
    assert advice(repository / "Q2_K", "64Gi").endswith("There is no smaller quantisation beside it")
    with range_server(repository) as web:
        assert advice(f"{web.url}/{first_part('Q8_0')}", "64Gi").endswith("its server has no listing")


def test_another_model_or_a_damaged_file_of_a_like_name_is_passed_over(tmp_path):
    whole = quantised(kimi_k2(), "Q2_K")
    tensors = {name: tensor for name, tensor in whole.tensors.items() if not name.startswith("blk.60.")}
    shorter = replace(whole, metadata=whole.metadata | {"deepseek2.block_count": 60}, tensors=tensors)
    write_hollow(tmp_path / "m.gguf", quantised(kimi_k2(), "Q8_0"))
    write_hollow(tmp_path / "m.Q2_K.gguf", shorter)
    write_hollow(tmp_path / "m.Q2_K_L.gguf", whole, parts=99)[-1].unlink()
    message = advice(tmp_path / "m.gguf", "400Gi")
    assert "No smaller quantisation beside it fits" in message and message.endswith("and 1 more")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Two quantisations of a tiny model, and a shard that holds only the smaller."""
    folder = tmp_path_factory.mktemp("small")
    header = read_file_header(write_tiny_model(folder / "m.gguf", context=256), vocabulary=False)
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith("tokenizer.")}
    files = {
        kind: write_hollow(folder / f"m-{kind}.gguf", retyped(replace(header, metadata=metadata), kind))[0]
        for kind in ("F32", "Q4_0")
    }
    totals = [plan(file, "1Gi")["shards"][0] for file in files.values()]
    least = [shard["memory"]["total"] - shard["memory"]["kv"] * 3 // 4 for shard in totals]
    return files, int((sum(least) / 2 + (32 << 20)) / 0.99)


def retyped(header, kind):
    tensors = {
        n: replace(t, type=TensorType[kind]) if len(t.shape) > 1 else t for n, t in header.tensors.items()
    }
    return replace(header, tensors=tensors)


def test_a_buckets_folders_are_searched(s3, small, tmp_path):
    files, shard = small
    for kind, file in files.items():
        s3.put_object(Bucket="private", Key=f"a b+/{kind}/{file.name}", Body=file.read_bytes())
    keys = secret(tmp_path / "keys", AWS_ACCESS_KEY_ID=S3_KEY, AWS_SECRET_ACCESS_KEY=S3_SECRET)
    flags = ["--endpoint", s3.meta.endpoint_url, "--credentials", keys]
    assert "fits is s3://private/a b+/Q4_0/m-Q4_0.gguf," in advice(
        "s3://private/a b+/F32/", shard, flags=flags
    )


def test_a_registrys_tags_and_an_artifacts_files_are_searched(small, tmp_path):
    files, shard = small
    layers = {}
    for kind, file in files.items():
        shutil.copy(file, tmp_path / (digest := digest_of(file.read_bytes())))
        title = {"org.opencontainers.image.title": file.name}
        layers[kind] = {"digest": digest, "size": file.stat().st_size, "annotations": title}
    tags = {"1b-F32": ["F32"], "1b-Q4_0": ["Q4_0"], "2b-Q4_0": ["Q4_0"], "both": list(files)}
    for tag, kinds in tags.items():
        (tmp_path / tag).write_text(json.dumps({"layers": [layers[kind] for kind in kinds]}))
    with range_server(tmp_path, TokenRegistry, token="hush", login=None) as registry:
        uri = registry.url.replace("http", "oci") + "/ai/m"
        assert advice(f"{uri}:1b-F32", shard).endswith("the registry does not list its tags")
        (tmp_path / "list").write_text(json.dumps({"tags": list(tags)}))
        assert named(advice(f"{uri}:1b-F32", shard)) == f"{uri}:1b-Q4_0"
        assert named(advice(f"{uri}:both#m-F32.gguf", shard)) == f"{uri}:both#m-Q4_0.gguf"
    assert not any("2b" in request.path.rpartition("/")[2][:2] for request in registry.requests)


def test_tables_are_shown_as_disk_and_a_smaller_table_is_named_where_disk_is_short(tmp_path):
    for label, kind in ("Q8_0", "Q8_0"), ("Q4_0", "Q4_0"):
        write_hollow(tmp_path / f"V41-{label}.gguf", quantised(deepseek_v41_flash(), "IQ2_XXS", kind))
    path = tmp_path / "V41-Q8_0.gguf"
    first, second = plan(path, "160Gi,disk=100Gi", "160Gi")["shards"]
    assert first["layers"]["end"] <= 14
    assert [first["disk"], second["disk"]] == pytest.approx([104.9e9] * 2, rel=0.001)
    printed = CliRunner().invoke(app, ["plan", str(path), "--shard=192Gi"]).stdout
    assert "shard-0 also keeps 195.3 GiB of n-gram tables on disk" in printed
    message = advice(path, "192Gi,disk=150Gi")
    assert "for want of disk" in message and named(message).endswith("V41-Q4_0.gguf")
