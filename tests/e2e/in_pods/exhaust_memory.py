"""Run inside the container of a shard with under 1 GB: takes memory until the kernel kills the shard."""

import os
import time
from pathlib import Path

(shard,) = [
    folder for folder in Path("/proc").glob("[0-9]*") if (folder / "comm").read_text().strip() == "layerline"
]
# A file in memory counts against the container but not this process, so the shard stays the largest.
ballast = os.memfd_create("ballast")
for _ in range(200):
    if shard.exists():
        os.write(ballast, bytes(5 << 20))
        time.sleep(0.01)
