"""Runs the `layerline` command in a fork of a process that has done its imports, which take seconds.

From its entry on, the command runs as it does for users, and so do the shards that it starts.
"""

import functools
import multiprocessing.forkserver
import multiprocessing.reduction
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil

from support import interpreter


@functools.cache
def fork_server():
    """Returns the `multiprocessing` context whose processes begin with the imports done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.warm_imports"])
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path), PYTHONSAFEPATH="1"):
        multiprocessing.forkserver.ensure_running()
    return context


class Descriptor(int):
    """Passes an open file to the fork."""

    def __reduce__(self):
        return _detached, (multiprocessing.reduction.DupFd(int(self)),)


def _detached(duplicate):
    return duplicate.detach()


class WarmCommand:
    """A running command, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, *, stdin=None, stdout=None, stderr=None, env=None):
        self.args = list(map(str, arguments))
        files = {number: Descriptor(f.fileno()) for number, f in enumerate((stdin, stdout, stderr)) if f}
        self._process = fork_server().Process(target=_run, args=(self.args, files, dict(env or os.environ)))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(arguments, files, environment):
    from layerline_cli.local import shard_processes
    from layerline_cli.main import main

    for number, descriptor in files.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    if 0 in files:
        sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    if "triton" in arguments:
        interpreter.hasten()
    sys.argv = ["layerline", *arguments]
    shard_processes.subprocess = SimpleNamespace(Popen=_start_shards)
    main()


def _start_shards(command, *, pass_fds, **options):
    """Forks local mode's shards. A restart comes when there are threads, which a fork would not survive."""
    from layerline_cli.local import shard_main

    if psutil.Process().num_threads() > 1:
        return subprocess.Popen(command, pass_fds=pass_fds, **options)
    if pid := os.fork():
        return _Child(pid)
    try:
        os.setsid()
        # The others are replaced and not closed, so that no object of the parent's closes a reused number.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {
            2,
            nothing,
            *pass_fds,
        }:
            os.dup2(nothing, descriptor)
        sys.argv = command[command.index(shard_main.__name__) :]
        shard_main.main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


class _Child:
    """Gives local mode the methods of `subprocess.Popen` that it uses."""

    def __init__(self, pid):
        self._pid, self._status = pid, None

    def wait(self, options=0):
        if self._status is None and (found := os.waitpid(self._pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(found[1])
        return self._status

    def poll(self):
        return self.wait(os.WNOHANG)

    def kill(self):
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)
