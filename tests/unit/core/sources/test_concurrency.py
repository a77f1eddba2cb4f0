"""Requests that are made a few at a time."""

import subprocess
import sys

FIRST_FAILS_AND_SECOND_STALLS = """
import time
from layerline.sources.concurrency import map_concurrently
list(map_concurrently(time.sleep, [-1, 600]))
"""


def test_a_stalled_request_does_not_keep_a_failed_command_from_ending():
    command = [sys.executable, "-c", FIRST_FAILS_AND_SECOND_STALLS]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert "must be non-negative" in ended.stderr
