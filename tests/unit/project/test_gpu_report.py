"""Tests the runner of `make gpu-check`, with checks that pass, fail and hang."""

import runpy
import time
from pathlib import Path

import psutil
import pytest

from support.processes import eventually

pytestmark = pytest.mark.slow
REPORT = runpy.run_path(Path(__file__).parents[2] / "gpu/report.py")
Check, Report = REPORT["Check"], REPORT["Report"]
# It leaves an orphan in a session of its own and a temporary file, as a killed server would.
HANGS = """
import subprocess, tempfile, time
orphan = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True, text=True)
print("left", orphan.strip(), tempfile.mkstemp()[1])
time.sleep(100)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_goes_on_past_a_failure_and_a_hang_and_leaves_nothing_behind(tmp_path):
    report = Report(tmp_path / "new/report.md", tmp_path, {})
    fails = Check("fails", ("-c", "import os, sys; os.write(1, b'\\xff' + b'x' * 99999); sys.exit('why')"))
    assert not report.run([fails], time.monotonic() + 60)
    assert not report.run([Check("hangs", ("-c", HANGS))], time.monotonic() + 3)
    assert report.run(
        [Check("passes", ("-c", "import os; print(os.getcwd() + '/a')"))], time.monotonic() + 60
    )
    assert not report.passed

    text = (tmp_path / "new/report.md").read_text()
    rows = [line.split(" | ")[:2] for line in text.splitlines()[4:7]]
    assert rows == [["| fails", "FAILED"], ["| hangs", "OUT OF TIME"], ["| passes", "passed"]]
    assert "xwhy\n" in text and len(text) < 20_000
    assert text.endswith("\n    a\n")
    pid, file = text.split("    left ")[1].split()[:2]
    eventually(lambda: has_ended(int(pid)))
    assert not Path(file).exists()
