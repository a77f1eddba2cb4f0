"""The entry of `layerline` and of `kubectl layerline`."""

import io
import os
import signal
import sys
from pathlib import Path

from layerline_cli.plugin.terminal import escape_controls

_KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


def main() -> None:
    """Prepares the process, runs the command, and prints a `LayerlineError` as one line."""
    # The kernel drops a signal that a container's first process does not handle. A pod that is deleted
    # during the slow imports would then run for all of its long grace period.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    # These are read at import. The parts do their own threading, and gRPC's log is not for users.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from layerline.errors import LayerlineError
    from layerline.open_file_limit import raise_open_file_limit
    from layerline_cli.app import app  # It imports numpy, so it must follow the variables.

    raise_open_file_limit()  # Shards and sources listen too, and child shards inherit it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    as_plugin = Path(sys.argv[0]).stem == "kubectl-layerline"
    try:
        app(_command_first(sys.argv[1:]), prog_name="kubectl layerline" if as_plugin else "layerline")
    except LayerlineError as error:
        sys.exit(f"layerline: {escape_controls(str(error))}")


def _command_first(words: list[str]) -> list[str]:
    """Moves kubectl's flags behind the command, since kubectl takes them before it too and Typer does not."""
    command: list[str] = []
    flags: list[str] = []
    while words and command in ([], ["rollout"]):
        if words[0] in _KUBECTL_FLAGS:
            flags, words = flags + words[:2], words[2:]
        elif words[0].startswith(("-n", *(f"{flag}=" for flag in _KUBECTL_FLAGS))):
            flags, words = flags + words[:1], words[1:]
        else:
            command, words = command + words[:1], words[1:]
    return command + flags + words
