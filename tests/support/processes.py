"""Runs the `layerline` command.

It is forked with its imports done, unless a test asks for a `cold` start, as users have it, or needs one for
a prefix or for variables that the interpreter reads.
"""

import atexit
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from support.warm_starts import WarmCommand

LAYERLINE = [sys.executable, "-m", "layerline_cli"]
# With nothing to verify, httpx does not spend 17 ms of each request on reading the authorities' certificates.
PLAIN_HTTP = {"trust_env": False, "verify": False}
_MAY_FORK = sys.platform == "linux" and not Path("/dev/nvidiactl").exists()
_reservations = contextlib.ExitStack()
atexit.register(_reservations.close)


def layerline(*arguments, input=None, env=None, cold=False):
    if _MAY_FORK and not (cold or env):
        return _run_warm(arguments, input or "")
    command = [*LAYERLINE, *map(str, arguments)]
    return subprocess.run(
        command,
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        env=os.environ | (env or {}),
    )


def _run_warm(arguments, input):
    with contextlib.ExitStack() as stack:
        stdin, *outputs = (
            stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in range(3)
        )
        os.pwrite(stdin.fileno(), input.encode(), 0)
        process = WarmCommand(arguments, stdin=stdin, stdout=outputs[0], stderr=outputs[1])
        stack.callback(process.kill)
        status = process.wait(300)
        for output in outputs:
            output.seek(0)
        return subprocess.CompletedProcess(process.args, status, *(output.read() for output in outputs))


def assert_refused(result, *phrases):
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    assert all(phrase in result.stderr.splitlines()[-1] for phrase in phrases), result.stderr


def free_port(wanted=0):
    """Reserves any port, or the wanted one, until this process ends.

    A server takes seconds to start, and the kernel could give a released port to someone else meanwhile.
    It gives a bound one to nobody, yet a server that sets SO_REUSEADDR can still listen on it.
    """
    holder = _reservations.enter_context(socket.socket())
    # The option comes second, so that a wanted port which another test has reserved is refused.
    holder.bind(("", wanted))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def eventually(check, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError, httpx.TransportError):
            if result := check():
                return result
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


@contextlib.contextmanager
def started(*arguments, prefix=(), cold=False, **options):
    with tempfile.TemporaryFile("w+") as log:
        if _MAY_FORK and not (cold or prefix):
            process = WarmCommand(arguments, stderr=log, **options)
        else:
            process = subprocess.Popen([*prefix, *LAYERLINE, *map(str, arguments)], stderr=log, **options)
        process.log = lambda: os.pread(log.fileno(), 1 << 20, 0).decode()
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(process.log())


@contextlib.contextmanager
def shard_processes(count, *flags, **options):
    """Yields (process, address) pairs."""
    with contextlib.ExitStack() as stack:
        ports = [free_port() for _ in range(count)]
        caches = [{"LAYERLINE_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())} for _ in ports]
        processes = [
            stack.enter_context(started("shard", "--port", port, *flags, env=os.environ | cache, **options))
            for port, cache in zip(ports, caches, strict=True)
        ]
        for process in processes:
            eventually(lambda process=process: "listening on" in process.log())
        yield [(process, f"127.0.0.1:{port}") for process, port in zip(processes, ports, strict=True)]


@dataclass
class Server:
    """A running `layerline serve`, with shorthands for calling it."""

    process: subprocess.Popen
    url: str

    def get(self, path):
        return httpx.get(self.url + path, **PLAIN_HTTP)

    def post(self, path, **options):
        return httpx.post(self.url + path, timeout=120, **PLAIN_HTTP, **options)

    def streaming(self, path, body):
        """A connection that has sent the request and reads nothing."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", path, json.dumps(body))
        return contextlib.closing(connection)

    def cluster(self):
        return self.get("/v1/cluster").json()


@contextlib.contextmanager
def serving(*arguments, **options):
    port = free_port()
    with started("serve", *arguments, "--port", port, **options) as process:
        eventually(lambda: process.poll() is not None or "serving on" in process.log())
        assert process.poll() is None, process.log()
        yield Server(process, f"http://127.0.0.1:{port}")
