"""Prompts that come from a file which is not UTF-8."""

import os
import subprocess

from support.processes import LAYERLINE, assert_refused, layerline

LATIN_1 = "Un café?".encode("latin-1")
UTF_8 = {"PYTHONUTF8": "1"}


def test_as_an_argument(tiny_model):
    refused = layerline("run", tiny_model, "-p", os.fsdecode(LATIN_1), env=UTF_8)
    assert_refused(refused, "the prompt is not UTF-8")


def test_on_standard_input(tiny_model):
    saved = "Hello\r\n".encode("utf-16")
    refused = subprocess.run([*LAYERLINE, "run", tiny_model], input=saved, capture_output=True, timeout=300)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert b"standard input is not UTF-8" in refused.stderr.splitlines()[-1]
