"""The real shard, with a made-up GPU of GPU_GIB that holds no weights and is as fast as any other."""

import os

import torch

from layerline.errors import Problem
from layerline.protocol.shard_state import Gpu
from layerline_cli.main import main
from layerline_shard.device import probe, selection

GIB = int(os.environ["GPU_GIB"])


class HollowBackend:
    """Accepts every matrix, and reads none of its rows."""

    name = "reference"
    instruction_set = "sm_89"
    device = torch.device("meta")

    def use_threads(self, threads):
        pass

    def drop_buffers(self):
        pass

    def prepare(self, requirements):
        pass

    def load_matrix(self, info, rows, allocator=None):
        return info


selection.visible_gpus = lambda: ["cuda:0"]
probe.query_gpu = lambda _: Gpu(name=f"Made-up {GIB} GB", total_bytes=GIB << 30, free_bytes=GIB << 30)
probe._allocated = lambda _: 0
probe.measure_speeds = lambda *_: (1e11, 1e13)
probe.why_no_kernels = lambda _: Problem(reason="GPUTooOld", message="it is made up")
probe.open_backend = lambda device, name: HollowBackend()
main()
