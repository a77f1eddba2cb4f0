"""Runs checks as processes with a deadline, and keeps a report of how each ended and what it printed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import psutil

_KEPT_CHARACTERS = 6000  # from each end of an output, so that a report fits in a bug's attachment
_MARK = "LAYERLINE_CHECK"


class Check(NamedTuple):
    title: str
    arguments: tuple  # for Python
    variables: dict | None = None


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


class Report:
    """A Markdown file, which is written again after each check so that an interruption leaves it whole."""

    def __init__(self, path, folder, variables):
        self._path, self._folder, self._variables = path, folder, variables
        self._outcomes = {}
        path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def passed(self):
        return all(outcome.verdict == "passed" for outcome in self._outcomes.values())

    def run(self, checks, deadline):
        """Runs `checks` side by side until `deadline` on the monotonic clock. Returns whether all passed."""
        self._outcomes |= {check.title: Outcome("not finished", 0, "") for check in checks}
        self._write()
        with ThreadPoolExecutor(len(checks)) as pool:
            titles = {pool.submit(self._outcome_of, check, deadline): check.title for check in checks}
            for future in as_completed(titles):
                self._outcomes[titles[future]] = outcome = future.result()
                print(f"{titles[future]}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
                self._write()
        return all(self._outcomes[check.title].verdict == "passed" for check in checks)

    def _outcome_of(self, check, deadline):
        started = time.monotonic()
        # A check that is killed cannot delete its models, so they go in a folder of ours.
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
            own = {"TMPDIR": scratch, _MARK: scratch, "PYTHONUNBUFFERED": "1", **(check.variables or {})}
            process = subprocess.Popen(
                [sys.executable, *map(str, check.arguments)],
                cwd=self._folder,
                env=os.environ | self._variables | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                verdict = "FAILED" if process.wait(max(0, deadline - started)) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
                process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(3)
            _end_processes_marked(scratch)
            process.wait()
            log.seek(0)
            return Outcome(verdict, time.monotonic() - started, log.read())

    def _write(self):
        outcomes = self._outcomes.items()
        lines = ["# layerline's GPU check", "", "| Check | Result | Seconds |", "|---|---|---|"]
        lines += [f"| {title} | {outcome.verdict} | {outcome.seconds:.0f} |" for title, outcome in outcomes]
        for title, outcome in outcomes:
            output = outcome.output.replace(f"{self._folder}/", "").replace(f"{Path.home()}/", "~/")
            if len(output) > 2 * _KEPT_CHARACTERS:
                output = f"{output[:_KEPT_CHARACTERS]}\n[...]\n{output[-_KEPT_CHARACTERS:]}"
            lines += ["", f"## {title}", "", *(f"    {line}" for line in output.splitlines())]
        self._path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _end_processes_marked(mark):
    """Kills what a check started, orphans included, since those would hold the card during the next one."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == mark:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
