"""The entry of the shards that local mode starts. Torch is imported once, and the others are forked.

The arguments are the probe's threads and, for each shard, SOCKET=DEVICE. A shard reads its certificates from
its socket, where no other user can see them. It writes its process id and then its port there, and exits when
the other end closes, however the parent ends.
"""

import contextlib
import logging
import os
import signal
import sys
import threading

from layerline_cli.importing import importing


def _fork_shards(descriptors: list[int]) -> int:
    """Forks a process for each socket but the first, and returns in each the socket that is its own."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A sibling that ends then leaves no zombie.
    own = next((descriptor for descriptor in descriptors[1:] if not os.fork()), descriptors[0])
    for descriptor in set(descriptors) - {own}:
        os.close(descriptor)
    return own


def _read_from_parent(descriptor: int) -> bytes:
    with contextlib.suppress(OSError), os.fdopen(descriptor, "rb", closefd=False) as parent:
        if (message := parent.readline()).endswith(b"\n"):
            return message
    os._exit(0)  # The parent has gone.


def _exit_with_parent(descriptor: int) -> None:
    try:
        os.read(descriptor, 1)
    finally:
        os._exit(0)


def main() -> None:
    logging.basicConfig(format="shard: %(message)s")
    devices = {int(descriptor): device for descriptor, device in (pair.split("=") for pair in sys.argv[2:])}
    with importing():  # The imports are here so that they run with the collector paused.
        from layerline.rpc import tls
        from layerline_shard.distributed.pod_mailboxes import open_mailboxes
        from layerline_shard.server.launch_config import LaunchConfig
        from layerline_shard.server.process import run_shard
    # The shards inherit these, and so pass activations to each other as the workers of a pod do.
    views = open_mailboxes(list(devices.values())) if len(devices) > 1 else []
    descriptor = _fork_shards(list(devices))
    mailboxes = dict(zip(devices, views, strict=False)).get(descriptor)

    def report(number: int) -> None:
        with contextlib.suppress(OSError):  # The parent has gone.
            os.write(descriptor, b"%d\n" % number)

    report(os.getpid())
    tls.use_on_loopback(tls.Certificates.model_validate_json(_read_from_parent(descriptor)))
    threading.Thread(target=_exit_with_parent, args=(descriptor,), daemon=True).start()
    launch = LaunchConfig(host="127.0.0.1", port=0, device=devices[descriptor], mailboxes=mailboxes)
    run_shard(launch, probe_threads=int(sys.argv[1]), on_listening=report)


if __name__ == "__main__":
    main()
