import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support import models
from support.processes import assert_refused, eventually, layerline, serving, shard_processes
from support.requirements import missing, public_data

GREEDY = ["--temperature", 0, "-n", 12]
MANIFEST = """\
kind: Namespace
---
apiVersion: layerline.dev/v1alpha1
kind: InferenceCluster
spec:
  model: {uri: "pvc://models/smol.gguf"}
  limits: {maxTotalTokens: 2048}
  shards:
    - {name: big, layers: {start: 0, end: 21}, resources: {limits: {memory: 1G, cpu: 1500m}}}
    - {name: small, count: 2, resources: {limits: {memory: 600Mi}}}
"""


@pytest.fixture(scope="module")
def smol():
    return models.converted("135M", "Q8_0")


def cluster_toml(addresses, ranges=(), head=""):
    pins = [f"layer_start = {start}\nlayer_end = {end}\n" for start, end in ranges] or [""] * len(addresses)
    tables = enumerate(zip(addresses, pins, strict=True))
    return head + "".join(
        f'\n[[shards]]\nname = "s{i}"\naddress = "{address}"\n{pin}' for i, (address, pin) in tables
    )


def test_run_prints_only_the_answer_and_a_chat_remembers(smol):
    one = layerline("run", smol, "--shards", 2, "-p", "What is the capital of France?", *GREEDY)
    assert one.stdout.startswith("The capital of France is Paris.") and one.stdout.count("\n") == 1
    chat = layerline("run", smol, *GREEDY, input="What is the capital of France?\r\n\nAnd of Italy?\n")
    assert chat.stdout.startswith(one.stdout) and "Rome" in chat.stdout


def test_distributed_shards_need_not_see_the_file(smol, tmp_path):
    hidden = tmp_path / "models"
    hidden.mkdir()
    (hidden / "smol.gguf").write_bytes(smol.read_bytes())
    blinded = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        hidden,
    ]
    looked = subprocess.run([*blinded, "ls", hidden], capture_output=True, text=True)
    if looked.returncode:
        missing("mount namespaces")
    assert looked.stdout == ""

    with shard_processes(2, prefix=blinded) as started:
        text = cluster_toml(
            [address for _, address in started], [(7, 30), (0, 7)], 'model_path = "models/smol.gguf"'
        )
        # As Notepad saves it.
        (tmp_path / "cluster.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        result = layerline(
            "run", "--distributed", tmp_path / "cluster.toml", "--raw", "-p", "1, 2, 3, 4,", *GREEDY
        )
    assert result.stdout == " 5, 6, 7, 8,\n"
    assert "0-6 on s1, 7-29 on s0" in result.stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_no_process_is_left_behind(tiny_model, number):
    heeding = ["env", "--default-signal=INT", "LAYERLINE_SHARDS=2"]  # tests in a background job ignore SIGINT
    with serving(tiny_model, start_new_session=True, prefix=heeding) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert sum("layerline_cli.local.shard_main" in child.cmdline() for child in children) == 2
        os.killpg(server.process.pid, number)  # as a terminal does
        server.process.wait(60)
        eventually(lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children))
        assert "Traceback" not in server.process.log()


def test_shards_that_end_as_they_start_are_an_error(tiny_model, tmp_path):
    (tmp_path / "torch.py").write_text("import os; os._exit(3)")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    assert_refused(layerline("run", tiny_model, "--shards", 2, "-p", "a", env=env), "ended as it started")


def test_kv_memory_is_taken_as_it_is_used_and_given_back(smol):
    with serving(smol, "--cache-tokens", 100_000, "--no-prefix-cache", cold=True) as server:
        children = psutil.Process(server.process.pid).children()
        (child,) = [child for child in children if "layerline_cli.local.shard_main" in child.cmdline()]
        assert server.cluster()["shards"][0]["memory"]["kv"] > 2 << 30
        assert child.memory_info().rss < 600 << 20
        server.post("/v1/completions", json={"prompt": " a" * 300, "max_tokens": 1})
        warm = child.memory_info().rss
        server.post("/v1/completions", json={"prompt": " a" * 1200, "max_tokens": 1})
        eventually(lambda: child.memory_info().rss < warm + (10 << 20), 10)  # its pages take 26 MiB


def test_plan_splits_by_memory_and_reads_manifests(smol, tmp_path):
    plan = json.loads(layerline("plan", smol, "--shard", "2Gi", "--shard", "380Mi", "--json").stdout)
    big, small = plan["shards"]
    assert plan["context"] == 8192 and big["layers"]["end"] == small["layers"]["start"] > 20
    assert all(shard["memory"]["total"] <= shard["available"] for shard in plan["shards"])

    (tmp_path / "ic.yaml").write_text(MANIFEST, encoding="utf-8-sig", newline="\r\n")
    table = layerline("plan", smol, "-f", tmp_path / "ic.yaml").stdout
    assert "context of 2,048" in table and table.splitlines()[2].split()[:2] == ["big-0", "0-20"]
    assert_refused(layerline("plan", "-f", tmp_path / "ic.yaml"), "only inside Kubernetes")
    assert_refused(layerline("plan", smol, "--shard", "400Mi"), "needs", "available", "would fit")


def test_tokenize_works_on_a_vocabulary_alone(smol):
    vocabulary = public_data("vocab") / "ggml-vocab-llama-spm.gguf"
    texts = Path(f"{vocabulary}.inp").read_text().split("\n__ggml_vocab_test__\n")
    expected = list(map(int, Path(f"{vocabulary}.out").read_text().split("\n")[len(texts) - 2].split()))
    assert json.loads(layerline("tokenize", vocabulary, "--no-special", input=texts[-2]).stdout) == expected
    assert json.loads(layerline("tokenize", smol, input="<|im_start|>").stdout) == [1]


def test_bad_models_get_one_clear_line(smol, tmp_path):
    (tmp_path / "notes.gguf").write_text("hello")
    (tmp_path / "cut.gguf").write_bytes(smol.read_bytes()[: 8 << 20])
    for model, phrase in [
        (tmp_path / "absent.gguf", "No such file"),
        ("~nobody-by-this-name/a.gguf", "No such file"),
        (tmp_path, "name one of cut.gguf, notes.gguf"),
        (tmp_path / "notes.gguf", "not a GGUF"),
        (tmp_path / "cut.gguf", "truncated"),
        ("ftp://127.0.0.1/key", "not supported"),
    ]:
        result = layerline("run", model, "-p", "hi")
        assert_refused(result, phrase)
        assert len(result.stderr.splitlines()) == 1


def test_bad_cluster_files_name_the_cause(tiny_model, shards, tmp_path):
    two = shards[:2]
    for text, phrases in [
        (cluster_toml(two, [(0, 2), (3, 6)]), ["layer 2", "s0 and s1"]),
        (cluster_toml(two, [(0, 4), (3, 6)]), ["s0 and s1 overlap on layer 3"]),
        (cluster_toml(two).replace("address", "adress"), ["adress", "unknown key"]),
        (cluster_toml([two[0], two[0]]), ["2 shards have the address"]),
        (cluster_toml([two[0], two[0].replace("127.0.0.1", "localhost")]), ["two addresses of one shard"]),
        (cluster_toml(["elsewhere.invalid:1", two[0]]), ["cannot reach s1"]),
        (cluster_toml(["no-port"]), ["HOST:PORT"]),
        ("[[shards]\n", ["line 1"]),
        (
            cluster_toml(["127.0.0.1:1"], head="timeouts.connect_seconds = 1"),
            ["no answer from s0 at 127.0.0.1:1"],
        ),
    ]:
        (tmp_path / "cluster.toml").write_text(text)
        assert_refused(
            layerline("run", tiny_model, "--distributed", tmp_path / "cluster.toml", "-p", "hi"), *phrases
        )
