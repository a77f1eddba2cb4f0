"""The commands of the README and the quick start, read from those pages and run with a tiny model."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from layerline.spec.cluster import KIND
from layerline_cli.app import app
from layerline_cli.commands.manifest_file import read_specs
from support.charts import helm
from support.manual import ROOT, blocks, commands
from support.processes import layerline, serving

COMMANDS = list(
    dict.fromkeys(tuple(words) for page in ("README.md", "docs/quick-start.md") for words in commands(page))
)
EXAMPLE = yaml.safe_load((ROOT / "examples/smol.yaml").read_text())


def given_to(*start):
    """The arguments of each command that starts with these words."""
    named = [(Path(words[0]).name, *words[1:]) for words in COMMANDS]
    return [list(words[len(start) :]) for words in named if words[: len(start)] == start]


def after(flag, words):
    return words[words.index(flag) + 1]


def with_model(model, words):
    return [model if word.startswith("hf://") else word for word in words]


def output_of(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_no_command_escapes_this_file():
    assert {Path(words[0]).name for words in COMMANDS} == {
        "make",
        "layerline",
        "curl",
        "docker",
        "helm",
        "kubectl",
    }
    assert {words[0] for words in given_to("docker")} == {"build", "push"}
    assert {words[0] for words in given_to("helm")} == {"install"}
    assert {words[0] for words in given_to("kubectl")} <= {"apply", "wait", "port-forward", "layerline"}


def test_the_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {words[0] for words in given_to("make")} <= set(targets)


def test_our_commands_parse():
    for words in given_to("layerline") + given_to("kubectl", "layerline"):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("layerline", words)


def test_make_run_answers(tiny_model):
    assert given_to("make", "run") == [[]]
    recipe = output_of("make", "--dry-run", "--silent", "--old-file=.venv/.installed", "VENV=.venv", "run")
    program, *words = shlex.split(recipe)
    assert program == ".venv/bin/layerline"
    result = layerline(*with_model(tiny_model, words), "--max-tokens=4", cold=True)
    assert result.returncode == 0 and "shard-1" in result.stderr and " out, " in result.stderr, result.stderr


def test_the_plan_fits(tiny_model):
    (words,) = given_to("layerline", "plan")
    assert " fits, " in layerline("plan", *with_model(tiny_model, words), cold=True).stdout


def test_the_server_answers_curl(tiny_model):
    (words,) = given_to("layerline", "serve")
    with serving(*with_model(tiny_model, words), cold=True) as server:
        for words in given_to("curl"):
            (url,) = [word for word in words if word.startswith("localhost:8080/")]
            words[words.index(url)] = url.replace("localhost:8080", server.url)
            reply = json.loads(output_of("curl", "--noproxy", "*", "--fail", *words))
            assert reply["choices"][0]["message"]["role"] == "assistant"
        assert "text/html" in server.get("/").headers["content-type"]


def test_the_chart_runs_the_images_that_were_built_and_pushed():
    built = {after("-f", words): after("-t", words) for words in given_to("docker", "build")}
    assert all((ROOT / dockerfile).is_file() for dockerfile in built)
    assert {image for (image,) in given_to("docker", "push")} == set(built.values())
    version = yaml.safe_load((ROOT / "charts/layerline/Chart.yaml").read_text())["appVersion"]
    assert {image.rpartition(":")[2] for image in built.values()} == {version}  # as in the plain manifest
    for words in given_to("helm", "install"):
        objects = yaml.safe_load_all(output_of(helm(), "template", *words))
        (operator,) = [body for body in objects if body and body["kind"] == "Deployment"]
        (container,) = operator["spec"]["template"]["spec"]["containers"]
        assert container["image"] == built["operator/Dockerfile"]
        assert f"--shard-image={built['shard_image/Dockerfile']}" in container["args"]


def test_kubectl_is_given_the_example_and_its_name():
    name = EXAMPLE["metadata"]["name"]
    applied = [(ROOT / after("-f", words)).read_text() for words in given_to("kubectl", "apply")]
    assert all(yaml.safe_load(text) == EXAMPLE for text in applied + blocks("README.md", "yaml"))
    assert {tuple(words[:2]) for words in given_to("kubectl", "wait")} == {
        (f"{KIND.lower()}/{name}", "--for=condition=Ready")
    }
    assert {tuple(words) for words in given_to("kubectl", "port-forward")} == {(f"service/{name}", "8080")}


@pytest.mark.parametrize(
    "name", sorted(str(path.relative_to(ROOT / "examples")) for path in (ROOT / "examples").rglob("*.*"))
)
def test_each_example_is_read_here_or_tried_elsewhere(name):
    if "/" not in name and name.endswith(".yaml"):
        assert read_specs(ROOT / "examples" / name)  # and e2e/test_bad_input.py gives it to the API server
    else:
        tests = "unit/cli/local/test_config.py" if name.endswith(".toml") else "e2e/test_serving.py"
        assert Path(name).stem in (ROOT / "tests" / tests).read_text()
