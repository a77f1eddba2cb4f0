"""Shows progress on standard error, as a bar on a terminal and as a line now and then in a log."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

from layerline.protocol.progress import Progress as Measured
from layerline.protocol.progress import RateMeter

_QUIET_BYTES = 8 << 20  # Smaller jobs are over before anyone could read of them.


def say(message: str) -> None:
    """Prints a line for the user on standard error, which keeps it apart from the model's output."""
    print(message, file=sys.stderr, flush=True)


class ProgressMeter:
    """Shows the bytes, rate and time left of a download or a load. Its bar vanishes when it exits."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(binary_units=True)
        pace = TextColumn("{task.fields[pace]}")
        self._bar = Progress(*columns, pace, console=console, transient=True, redirect_stdout=False)
        self._interactive = console.is_terminal
        self._task: TaskID | None = None
        self._meter = RateMeter()
        self._last_quarter = ("", 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._task is not None:
            self._bar.stop()

    def show(self, activity: str, done: int, total: int) -> None:
        """Shows a job whose rate is to be measured here."""
        self.show_measured(activity, self._meter.measure(done, total, activity))

    def show_measured(self, activity: str, progress: Measured) -> None:
        done, total = progress.done, progress.total
        if total < _QUIET_BYTES:
            return
        if self._interactive:
            if self._task is None:
                self._bar.start()
                self._task = self._bar.add_task(activity, pace="")
            self._bar.update(
                self._task, description=activity, completed=done, total=total, pace=progress.pace()
            )
        elif (quarter := (activity, 4 * done // total)) != self._last_quarter:
            self._last_quarter = quarter
            say(f"{activity}: {progress.describe()}")
