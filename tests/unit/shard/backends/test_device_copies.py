"""Tests what can be seen of the calls to CUDA without a card."""

from unittest import mock

import pytest
import torch

from layerline_shard.backends.device_copies import make_current


@pytest.mark.parametrize(("name", "chosen"), [("cpu", []), ("cuda", []), ("cuda:0", [0]), ("cuda:2", [2])])
def test_a_gpu_without_a_number_is_the_current_one(name, chosen):
    with mock.patch.object(torch._C, "_cuda_setDevice", create=True) as set_device:
        make_current(torch.device(name))
    assert [call.args[0] for call in set_device.call_args_list] == chosen
