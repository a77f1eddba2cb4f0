"""Tests which errors end a shard's process, and with which exit code."""

import subprocess
import sys


def test_a_failed_device_ends_its_process_and_a_bad_step_does_not():
    program = """
import os, torch
from layerline_shard.device.gpu_faults import end_if_device_failed
full, fault = torch.OutOfMemoryError(), torch.AcceleratorError()
for error, device in [(full, "cuda"), (fault, "cuda"), (ValueError(), "cuda"), (fault, "cpu")]:
    if not os.fork():
        end_if_device_failed(error, torch.device(device))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "71",
        "70",
        "0",
        "0",
    ]
