"""The shards that local mode starts. Torch is imported once, and each shard but the first is then forked.

The arguments are the probe's threads and, for each shard, SOCKET=DEVICE. A shard hears there its
certificates, which no other user can then read. It says its process id and then its port, and ends when the
other end closes, however the parent ends.
"""

import contextlib
import logging
import os
import signal
import sys
import threading

from layerline_cli.importing import importing


def _own_line(lines: list[int]) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a sibling that ends leaves no zombie
    own = next((line for line in lines[1:] if not os.fork()), lines[0])
    for line in set(lines) - {own}:
        os.close(line)
    return own


def _hear(line: int) -> bytes:
    with contextlib.suppress(OSError), os.fdopen(line, "rb", closefd=False) as parent:
        if (said := parent.readline()).endswith(b"\n"):
            return said
    os._exit(0)  # the parent has gone


def _follow_parent(line: int) -> None:
    try:
        os.read(line, 1)
    finally:
        os._exit(0)


def main() -> None:
    logging.basicConfig(format="shard: %(message)s")
    devices = {int(line): device for line, device in (pair.split("=") for pair in sys.argv[2:])}
    with importing():
        from layerline.rpc import tls
        from layerline_shard.server.launch_config import LaunchConfig
        from layerline_shard.server.process import run_shard
    line = _own_line(list(devices))

    def tell(number: int) -> None:
        with contextlib.suppress(OSError):  # the parent has gone
            os.write(line, b"%d\n" % number)

    tell(os.getpid())
    tls.use_on_loopback(tls.Certificates.model_validate_json(_hear(line)))
    threading.Thread(target=_follow_parent, args=(line,), daemon=True).start()
    launch = LaunchConfig(host="127.0.0.1", port=0, device=devices[line])
    run_shard(launch, probe_threads=int(sys.argv[1]), on_listening=tell)


if __name__ == "__main__":
    main()
