"""A process that puts rows in a pod's buffer when it is told to."""

import contextlib

import numpy as np
import torch

from layerline_shard.backends.device_copies import make_current, to_device, wait_for
from layerline_shard.server.device_links import DeviceLinks
from support.shard_forks import inherited, to_inherit
from support.warm_starts import fork_server


def rows_for(seed):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rng.integers(1, 200), 1000), np.float32)


@contextlib.contextmanager
def sending_process(mailboxes, address):
    """Yields the process, and a function that has it send `rows_for(seed)` and returns their name."""
    ours, theirs = fork_server().Pipe()
    process = fork_server().Process(target=_send, args=(theirs, mailboxes, to_inherit(mailboxes), address))
    with theirs:
        process.start()
    try:
        yield process, lambda seed: ours.send(seed) or ours.recv()
    finally:
        process.kill()
        ours.close()


def _send(orders, mailboxes, sockets, address):
    device = torch.device(mailboxes.devices[mailboxes.worker])
    make_current(device)
    link = DeviceLinks(inherited(mailboxes, sockets)).connect(address)
    while True:
        name = link.put(to_device(rows_for(orders.recv()), device))
        wait_for(device)
        orders.send(name)
