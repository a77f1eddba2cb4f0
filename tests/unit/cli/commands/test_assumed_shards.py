"""The descriptions of GPUs that `layerline plan --shard` refuses."""

import pytest

from layerline.errors import LayerlineError
from layerline_cli.commands.assumed_shards import described_shard


@pytest.mark.parametrize("text", ["gpu=24Gi", "32Gi,gpu", "32Gi,gpu=", "32Gi,gpu-bandwidth=1G"])
def test_a_malformed_gpu_is_refused_with_an_example(text):
    with pytest.raises(LayerlineError, match="128Gi,cores=16,gpu=24Gi"):
        described_shard("a", text)


def test_a_host_must_hold_its_gpus_process():
    with pytest.raises(LayerlineError, match="the host's memory"):
        described_shard("a", "1Gi,gpu=24Gi")
    assert described_shard("a", "4Gi,gpu=24Gi").host.capacity > 0
