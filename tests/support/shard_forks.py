"""Real shard processes that start at once, because they are warm starts that do not measure their speed.

They suit only tests that choose the plan themselves.
"""

import contextlib
import os
import signal
from typing import NamedTuple

from layerline_shard.distributed.pod_mailboxes import open_mailboxes
from support.warm_starts import Descriptor, fork_server


class ForkedShard(NamedTuple):
    pid: int
    address: str

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def shard_forks():
    """Yields a function that starts one more shard. Those that are still alive end with the block."""

    def fork(mailboxes=None):
        reader, writer = fork_server().Pipe(duplex=False)
        sockets = mailboxes and to_inherit(mailboxes)
        process = fork_server().Process(target=_serve, args=(writer, dict(os.environ), mailboxes, sockets))
        with reader:
            with writer:
                process.start()
            stack.callback(process.kill)
            return ForkedShard(process.pid, f"127.0.0.1:{reader.recv()}")

    with contextlib.ExitStack() as stack:
        yield fork


@contextlib.contextmanager
def forked_pod(size):
    """Yields so many shards that know each other as the workers of one pod."""
    views = open_mailboxes(["cpu"] * size)
    with shard_forks() as fork:
        yield [fork(mailboxes) for mailboxes in views]
    for descriptor in {descriptor for view in views for descriptor in view.descriptors}:
        os.close(descriptor)


def to_inherit(mailboxes):
    """Returns the mailboxes' sockets as an argument for a fork, where they get other numbers."""
    return [Descriptor(number) for number in mailboxes.descriptors]


def inherited(mailboxes, sockets):
    return mailboxes.model_copy(update={"inbox": sockets[0], "outboxes": tuple(sockets[1:])})


def _serve(port_writer, environment, mailboxes, sockets):
    from layerline_shard.device import probe
    from layerline_shard.server.launch_config import LaunchConfig
    from layerline_shard.server.process import run_shard

    os.environ.clear()
    os.environ.update(environment)
    probe.measure_speeds = lambda *_: (1e10, 1e10)
    mailboxes = mailboxes and inherited(mailboxes, sockets)
    run_shard(LaunchConfig(host="127.0.0.1", port=0, mailboxes=mailboxes), on_listening=port_writer.send)
