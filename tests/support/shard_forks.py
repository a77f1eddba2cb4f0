"""Real shard processes that start at once, because they are forked from a parent that has imported torch.

They skip the benchmark of their speed, so they suit only tests that choose the plan themselves.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import NamedTuple


class ForkedShard(NamedTuple):
    pid: int
    address: str

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def shard_forks():
    """Yields a function that starts one more shard. Those that are still alive end with the block."""

    def fork():
        print(file=parent.stdin, flush=True)
        pid, port = map(int, parent.stdout.readline().split())
        return ForkedShard(pid, f"127.0.0.1:{port}")

    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        yield fork


def _serve():
    from layerline_shard.device import probe
    from layerline_shard.server.launch_config import LaunchConfig
    from layerline_shard.server.process import run_shard

    def exit_with_parent():
        os.read(alive, 1)
        os._exit(0)

    probe.measure_speeds = lambda *_: (1e10, 1e10)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A killed shard then leaves no zombie.
    alive, held_by_parent = os.pipe()
    for _ in sys.stdin:
        if not os.fork():
            os.close(held_by_parent)
            threading.Thread(target=exit_with_parent, daemon=True).start()
            launch = LaunchConfig(host="127.0.0.1", port=0)
            run_shard(launch, on_listening=lambda port: print(os.getpid(), port, flush=True))
    os._exit(0)


if __name__ == "__main__":
    _serve()
