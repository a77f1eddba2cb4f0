"""The Triton back end with no GPU: whole shards under the interpreter, and the compiler."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.pipelines import coordinating, generate, plan_for
from support.processes import shard_processes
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


async def test_a_pipeline_of_triton_and_the_reference_agrees_with_the_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with (
        shard_processes(1, "--backend", "triton") as ((_, triton),),
        shard_processes(1, "--backend", "reference") as ((_, reference),),
        served_file(write_tiny_model(tmp_path / "m.gguf", layers=2)) as location,
    ):
        answers = []
        for stages, edges in [([reference], [0, 2]), ([triton, reference], [0, 1, 2]), ([triton], [0, 2])]:
            async with coordinating(plan_for(location, stages, edges)) as coordinator:
                answers.append(await generate(coordinator, list(range(20)), 3))
    expected, *others = (np.frombuffer(b"".join(row for _, row in answer), np.float32) for answer in answers)
    for actual in others:
        assert 0 < np.std(actual - expected) < 0.005 * np.std(expected)


def test_every_kernel_compiles_for_every_gpu_within_its_shared_memory():
    """In one variant each, and those that need the most. `make gpu-compile` takes them all."""
    source = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    kernels = re.findall(r"^@kernel\(.*\)\ndef (\w+)", source, re.MULTILINE)
    compiled = run("tests/gpu/compile_kernels.py", "--variants=1", interpret=False).splitlines()
    assert len(kernels) > 15
    assert sum("attend" in line and "'F32', size=576" in line for line in compiled) == 5
    assert {tuple(line.split()[:2]) for line in compiled} == {
        (f"sm_{capability}", kernel) for capability in (80, 86, 89, 90, 120) for kernel in kernels
    }


def test_the_gpu_benchmark_runs_from_end_to_end():
    assert "prefill" in run("bench/gpu.py", "--rehearse", interpret=True)
