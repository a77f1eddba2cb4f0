"""Tests the timeout that guards NCCL's set-up."""

import threading

import pytest

from layerline_shard.distributed.torch_group import call_with_timeout


def test_a_call_with_a_timeout_ends_whether_it_hangs_fails_or_returns():
    def fail():
        raise RuntimeError("refused")

    came = threading.Event()
    with pytest.raises(ConnectionError, match="did not come"):
        call_with_timeout(0.01, came.wait)
    with pytest.raises(RuntimeError, match="refused"):
        call_with_timeout(60, fail)
    call_with_timeout(60, came.set)
    assert came.is_set()
