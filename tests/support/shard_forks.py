"""Real shard processes that start at once, because they are warm starts that do not measure their speed.

They suit only tests that choose the plan themselves.
"""

import contextlib
import os
import signal
from typing import NamedTuple

from support.warm_starts import fork_server


class ForkedShard(NamedTuple):
    pid: int
    address: str

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def shard_forks():
    """Yields a function that starts one more shard. Those that are still alive end with the block."""

    def fork():
        reader, writer = fork_server().Pipe(duplex=False)
        process = fork_server().Process(target=_serve, args=(writer, dict(os.environ)))
        with reader:
            with writer:
                process.start()
            stack.callback(process.kill)
            return ForkedShard(process.pid, f"127.0.0.1:{reader.recv()}")

    with contextlib.ExitStack() as stack:
        yield fork


def _serve(port_writer, environment):
    from layerline_shard.device import probe
    from layerline_shard.server.launch_config import LaunchConfig
    from layerline_shard.server.process import run_shard

    os.environ.clear()
    os.environ.update(environment)
    probe.measure_speeds = lambda *_: (1e10, 1e10)
    run_shard(LaunchConfig(host="127.0.0.1", port=0), on_listening=port_writer.send)
