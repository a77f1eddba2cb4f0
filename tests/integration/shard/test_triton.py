"""The Triton back end with no GPU: whole shards under the interpreter, and the compiler."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.pipelines import coordinating, generate, plan_for
from support.processes import shard_processes
from support.requirements import llama_cpp
from support.runtime import served_file
from support.tiny import write_tiny_model

ROOT = Path(__file__).parents[3]
KERNELS = ROOT / "shard_image/layerline_shard/backends/cuda/kernels"


def run(script, *arguments, interpret):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TRITON_INTERPRET": str(int(interpret))}
    result = subprocess.run(
        [sys.executable, ROOT / script, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "cuts", [[0, 1, 2], pytest.param([0, 2], marks=pytest.mark.long)], ids=["first", "alone"]
)
async def test_a_triton_stage_agrees_with_the_reference(tmp_path, monkeypatch, cuts):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with (
        shard_processes(1, "--backend", "triton") as ((_, triton),),
        shard_processes(1, "--backend", "reference") as ((_, reference),),
        shard_processes(1) as ((_, native),),
        served_file(write_tiny_model(tmp_path / "m.gguf", layers=2)) as location,
    ):
        answers = []
        for stages, edges in [
            ([reference], [0, 2]),
            ([native, reference], cuts),
            ([triton, reference], cuts),
        ]:
            async with coordinating(plan_for(location, stages, edges)) as coordinator:
                answers.append(await generate(coordinator, list(range(20)), 3))
    expected, on_cpu, actual = (
        np.frombuffer(b"".join(row for _, row in answer), np.float32) for answer in answers
    )
    # Both round the activations to 8 bits, which the reference does not.
    assert 0 < np.std(actual - expected) < 1.25 * np.std(on_cpu - expected) < 0.05 * np.std(expected)


# The first is among the GPUs with the least shared memory.
@pytest.mark.parametrize(
    "targets",
    [["sm_89"], pytest.param(["sm_75", "sm_90", "sm_121", "gfx942", "gfx1100"], marks=pytest.mark.long)],
    ids=str,
)
def test_every_kernel_compiles_within_the_gpus_shared_memory_and_registers(targets):
    """It takes one variant of each, and those that need the most. `make gpu-compile` takes them all."""
    source = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    kernels = re.findall(r"^@kernel\([^)]*\)\ndef (\w+)", source, re.MULTILINE)
    compiled = run("tests/gpu/compile_kernels.py", "--variants=1", *targets, interpret=False).splitlines()
    assert len(kernels) > 15
    hungriest = (line for line in compiled if " attend " in line and "'F32', size=576" in line)
    assert {line.split()[0] for line in hungriest} == set(targets)
    assert {tuple(line.split()[:2]) for line in compiled} == {
        (target, kernel) for target in targets for kernel in kernels
    }


@pytest.mark.long
def test_the_check_of_a_card_runs_from_end_to_end(tmp_path):
    flags = "--rehearse", "--report", tmp_path / "report.md", "--llama-server", llama_cpp("llama-server")
    run("tests/gpu/check.py", *flags, interpret=True)
    report = (tmp_path / "report.md").read_text()
    assert report.count(" | passed | ") == 7
    assert "llama-server, prefill" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.long
def test_the_check_of_a_card_fails_without_one(tmp_path):
    with pytest.raises(AssertionError, match="The machine: FAILED"):
        run("tests/gpu/check.py", "--report", tmp_path / "report.md", interpret=False)
    assert "torch finds no GPU" in (tmp_path / "report.md").read_text()
