"""From flags to what local mode runs, and what may be alive when its shards are forked."""

import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from layerline.planner.candidate import Limits
from layerline.protocol.directive import EngineOptions
from layerline.protocol.model_location import ModelOptions
from layerline_cli.app import app

FLAGS = """--max-total-tokens 64 --cache-tokens 128 --max-step-tokens 32 --objective latency --threads 3
--no-prefix-cache --no-lookup --max-guesses 4 --draft-model d.gguf --draft-digest sha256:0
--wire-type bf16 --numa local --prefill-threads 2 --decode-threads 1"""


@pytest.mark.parametrize("command", [["run"], ["serve", "--port", "0"]], ids=lambda words: words[0])
def test_each_flag_reaches_local_mode(command, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("layerline_cli.local.cluster.run_locally", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("layerline_coordinator.server.http_server.bind", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    (cluster := tmp_path / "c.toml").write_text('[[shards]]\nname = "only"\naddress = "127.0.0.1:1"')
    words = [*command, "m.gguf", "--distributed", str(cluster), *FLAGS.split()]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0

    ((config, _, source, options, _),) = calls
    assert config.limits == Limits(
        context=64, cache_tokens=128, step_tokens=32, objective="latency", threads=3
    )
    assert config.engine_options == EngineOptions(
        prefixes=False, lookup=False, guesses=4, prefill_threads=2, decode_threads=1
    )
    assert (source.draft, source.draft_digest) == ("d.gguf", "sha256:0")
    assert options == ModelOptions(wire_type="bf16", numa="local")


def printed(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, check=True).stdout.strip()


def test_the_entry_sets_its_variables_before_any_library_reads_them():
    code = "import sys, layerline_cli.main; print(*{'numpy', 'grpc', 'huggingface_hub'} & set(sys.modules))"
    assert not printed(code)


@pytest.mark.skipif(sys.platform != "linux", reason="shards are forked only there")
def test_importing_a_shard_starts_no_thread_that_a_fork_would_lose():
    code = "import os, layerline_shard.server.grpc_service; print(len(os.listdir('/proc/self/task')))"
    assert printed(code, OPENBLAS_NUM_THREADS="1") == b"1"
