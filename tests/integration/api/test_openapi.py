"""schemathesis against the server's own OpenAPI document."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import serving
from support.requirements import public_data

EXAMPLES = 150 if os.environ.get("LAYERLINE_SOAK") else 12


@pytest.mark.long
def test_no_request_is_a_server_error(tiny_model, tmp_path):
    (tmp_path / "key").write_text("key")
    flags = ["--max-total-tokens=128", "--max-prompts-per-request=4", "--state-key-file", tmp_path / "key"]
    with serving(
        tiny_model, *flags, "--chat-template", public_data("templates") / "Qwen-Qwen3-0.6B.jinja"
    ) as server:
        assert {"/", "/v1/chat/completions", "/v1/state/import"} < server.get("/openapi.json").json()[
            "paths"
        ].keys()
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--no-color",
        ]
        command += ["--checks=not_a_server_error", f"--max-examples={EXAMPLES}", "--seed=1"]
        command += [
            "--phases=coverage,fuzzing" if EXAMPLES > 100 else "--phases=fuzzing",
            "--suppress-health-check=all",
        ]
        command += ["--header=Authorization: Bearer key", "--request-timeout=120"]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(ran.stdout[-3000:])
        assert ran.returncode == 0 and "Traceback" not in server.process.log()
