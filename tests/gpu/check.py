"""Checks layerline on this machine's first GPU, offline and within eight minutes, and writes one report."""

import argparse
import os
import sys
import time
from pathlib import Path

from report import Check, Report

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 460
_TIMED_SECONDS = 200  # of those, what the checks of results leave to the two measurements


def checks_of_results(rehearsal):
    """Returns the checks that time nothing, and so run side by side."""
    workers = max(1, min(len(os.sched_getaffinity(0)) - 3, 8))  # Each takes some of the card's memory.
    pytest = "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"
    # The interpreter is too slow for all of the kernels' cases.
    kernels = "tests/unit/shard" + "/backends/cuda/test_triton_graphs.py" * rehearsal
    same_bits = "tests/integration/models/test_triton_one_answer.py"
    pipelines = [f"tests/integration/shard/test_{name}.py" for name in ("gpu", "device_links")]
    host_experts = "tests/integration/serving/test_host_experts.py"
    return [
        Check("Kernels", (*pytest, "-n", workers, "-k", "triton", kernels)),
        Check("The same bits", (*pytest, "-k", "triton", same_bits, host_experts)),
        Check("Pipelines", (*pytest, *pipelines)),
        Check(
            "Shared memory and registers",
            ("tests/gpu/compile_kernels.py", "sm_90" if rehearsal else "--this-card", "--variants=1"),
            {"TRITON_INTERPRET": "0"},
        ),
    ]


def measurements(rehearsal, llama_server):
    flags = ["--rehearse"] * rehearsal
    return [
        Check("Memory, and steps", ("bench/gpu.py", *flags)),
        Check("The race", ("bench/gpu_race.py", *filter(None, [llama_server]), *flags)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="one that was built for the card, to race against")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="without a card, under Triton's interpreter")
    options, end = parser.parse_args(), time.monotonic() + SECONDS
    peer = options.llama_server and options.llama_server.expanduser().absolute()
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.getenv("PYTHONPATH")]))}
    variables |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(options.rehearse))}

    report = Report(options.report, ROOT, variables)
    machine = Check("The machine", ("tests/gpu/describe_machine.py", *["--rehearse"] * options.rehearse))
    # Without a usable card the tests would skip their cases or take the interpreter, and so prove nothing.
    if report.run([machine], time.monotonic() + 60):
        report.run(checks_of_results(options.rehearse), end - _TIMED_SECONDS)
        steps, race = measurements(options.rehearse, peer)
        report.run([steps], end - _TIMED_SECONDS * 0.6)
        report.run([race], end)
    print(f"The report is in {options.report}.")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
