"""Reaches the cluster through the user's kubectl, so every way of logging in that it knows works here."""

import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from layerline.errors import UNREACHABLE, LayerlineError

_CALL_SECONDS = 120.0  # This leaves time to log in through a browser.
_FORWARDING_SECONDS = 20.0
_FORWARDING = re.compile(r"Forwarding from (127\.0\.0\.1:\d+)")
_LOG_LINE = re.compile(r"[IWE]\d{4} \d\d:")


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl with one namespace, context and kubeconfig."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def run(self, *arguments: str) -> str:
        """Returns kubectl's output, or raises its error message."""
        try:
            ran = subprocess.run(
                self._command(*arguments),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_CALL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise LayerlineError(UNREACHABLE, f"kubectl gave no answer in {_CALL_SECONDS:.0f} s") from None
        if ran.returncode:
            raise _failure(ran.stderr)
        return ran.stdout

    @contextmanager
    def forwarded(self, target: str, port: int) -> Iterator[str]:
        """Yields a local URL for the port. The API server's proxy needs no process, but drops an API key."""
        command = self._command("port-forward", "--address=127.0.0.1", "--", target, f":{port}")
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True
            )
            addresses: list[str] = []
            known = threading.Event()

            def read() -> None:
                # It reads to the end, because kubectl writes a line for each connection and would stop at a
                # full pipe.
                assert process.stdout
                with process.stdout as lines:
                    for found in filter(None, map(_FORWARDING.match, lines)):
                        addresses.append(found[1])
                        known.set()
                known.set()

            try:
                threading.Thread(target=read, daemon=True).start()
                known.wait(_FORWARDING_SECONDS)
                if not addresses:
                    errors.seek(0)
                    why = _failure(errors.read().decode(errors="replace"))
                    raise LayerlineError(UNREACHABLE, f"cannot forward a port to {target}: {why}")
                yield f"http://{addresses[0]}"
            finally:
                process.kill()
                process.wait()

    def _command(self, *arguments: str) -> list[str]:
        if (program := shutil.which("kubectl")) is None:
            raise LayerlineError("NotInstalled", "this command needs kubectl, which is not on the PATH")
        return [program, *(f"--{name}={value}" for name, value in vars(self).items() if value), *arguments]


def _failure(stderr: str) -> LayerlineError:
    words = " ".join(line.strip() for line in stderr.splitlines() if not _LOG_LINE.match(line))
    words = re.sub(r"^(error|Error from server( \(\w+\))?): ", "", words) or "kubectl gave no answer"
    if "doesn't have a resource type" in words:
        words = "this cluster has no InferenceCluster resource type: install layerline, or check --context"
    return LayerlineError("KubectlFailed", words)
