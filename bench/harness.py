"""Starting servers and asking them for tokens, for all the benchmarks."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

LAYERLINE = [sys.executable, "-m", "layerline_cli"]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_reservations = []


def free_port():
    """Returns a port that stays bound, so that the kernel gives it to nobody while its server starts."""
    _reservations.append(holder := socket.socket())
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def free_ports(count):
    return [free_port() for _ in range(count)]


@contextlib.contextmanager
def running(*command, core=None, env=None):
    cores = psutil.Process().cpu_affinity()
    pinning = [] if core is None else ["taskset", "-c", str(cores[core % len(cores)])]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*pinning, *map(str, command)], stdout=log, stderr=log, env=env) as process,
    ):
        process.log = log
        try:
            yield process
        finally:
            process.kill()


def wait_for(process, check, seconds=300):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if check():
                return
        time.sleep(0.05)
    process.log.seek(0)
    last_words = process.log.read()[-1000:].decode(errors="replace")
    sys.exit(f"this did not come up: {' '.join(process.args)}\n{last_words}")


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def settle():
    """Waits until all that we started is idle, so that no server spins while another is timed."""
    for _ in range(100):
        with contextlib.suppress(psutil.NoSuchProcess):
            started = psutil.Process().children(recursive=True)
            before = cpu_seconds(started)
            time.sleep(0.1)
            if cpu_seconds(started) - before < 0.015:  # one tick of the kernel's clock
                return
    sys.exit("a server keeps using the processor while it has no request")


def accepts(port):
    socket.create_connection(("127.0.0.1", port)).close()
    return True


@contextlib.contextmanager
def http_server(*command):
    """Yields the base URL once /health answers."""
    port = free_port()
    with running(*command, "--port", port) as process:
        url = f"http://127.0.0.1:{port}"
        wait_for(process, lambda: get(f"{url}/health"))
        yield url


@contextlib.contextmanager
def workers(command, count, *, pinned):
    """Yields each worker's process and address. `command` takes the port as its last argument."""
    with contextlib.ExitStack() as stack:
        started = []
        for index, port in enumerate(free_ports(count)):
            # An empty cache for each, as a new pod has.
            env = os.environ | {"LAYERLINE_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
            process = stack.enter_context(running(*command, port, core=index if pinned else None, env=env))
            started.append((process, port))
        for process, port in started:
            wait_for(process, lambda port=port: accepts(port))
        yield [(process, f"127.0.0.1:{port}") for process, port in started]


def cluster_file(folder, addresses):
    path = Path(folder) / "cluster.toml"
    path.write_text("".join(f'[[shards]]\nname = "s{i}"\naddress = "{a}"\n' for i, a in enumerate(addresses)))
    return path


def get(url):
    with direct.open(url, timeout=30) as response:
        return json.load(response)


def post_completion(url, prompt, tokens, **extra):
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "cache_prompt": False,
    }
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body | extra).encode(), {"Content-Type": "application/json"}
    )
    return direct.open(request, timeout=3600)


def usage_of(url, prompt, tokens, **extra):
    with post_completion(url, prompt, tokens, **extra) as response:
        return json.load(response)["usage"]


def prompt_of(tokens, variant=0):
    """Each of these words is one token for SmolLM2. Variants differ within three, so no cache can help."""
    words = ["the", "old", "river", "and", "its", "green", "valley", "were", "quiet", "in", "winter"]
    starts = list(itertools.accumulate(variant // len(words) ** place for place in range(3)))
    return "".join(f" {words[(starts[min(i, 2)] + i) % len(words)]}" for i in range(tokens))
