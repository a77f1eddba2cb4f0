"""The command as the first process of a container, to which the kernel delivers only handled signals."""

import shutil
import subprocess
import sys

import pytest

AS_FIRST_PROCESS = ["unshare", "--map-root-user", "--pid", "--fork"]
STOPPED_WHILE_IMPORTING = """
import os, signal, sys
from layerline_cli.main import main
assert os.getpid() == 1
sys.addaudithook(lambda event, what: event == "import" and what[0] == "typer" and os.kill(1, signal.SIGTERM))
sys.argv = ["layerline", "--help"]
main()
"""


def test_a_pod_that_is_deleted_while_it_starts_does_not_wait_for_its_grace_period():
    if not shutil.which("unshare") or subprocess.run([*AS_FIRST_PROCESS, "true"], check=False).returncode:
        pytest.skip("it needs user namespaces")
    command = [*AS_FIRST_PROCESS, sys.executable, "-c", STOPPED_WHILE_IMPORTING]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 143
