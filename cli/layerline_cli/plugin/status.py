"""`status`: the view, once or kept current."""

import time
from collections.abc import Iterator
from contextlib import closing

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from layerline.errors import LayerlineError
from layerline_cli.plugin.live_metrics import LoadScraper
from layerline_cli.plugin.resource import POLL_SECONDS, Resource
from layerline_cli.plugin.status_view import UNBOUNDED, view
from layerline_cli.plugin.terminal import escape_controls


def show_status(resource: Resource, *, watch: bool) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = UNBOUNDED  # so that grep finds whole names and messages
    with closing(LoadScraper(resource.kubectl)) as gauges:
        views = _views(resource, gauges, console)
        if not watch:
            print(_rendered(console, next(views)))
        elif console.is_terminal and not console.is_dumb_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for latest in views:
                    live.update(latest, refresh=True)
        else:
            shown = ""
            for latest in views:
                if (text := _rendered(console, latest)) != shown:
                    print(shown := text, end="\n\n", flush=True)


def _views(resource: Resource, gauges: LoadScraper, console: Console) -> Iterator[Group]:
    """A watch outlasts an API server that is away for a while, which is when it is most wanted."""
    warnings: list[Text] = []
    while True:
        replicas = resource.status.get("replicaStatuses", ())
        loads = gauges.read([replica["coordinator"] for replica in replicas if "coordinator" in replica])
        yield Group(*warnings, view(resource, loads, console))
        time.sleep(POLL_SECONDS)
        try:
            resource, warnings = resource.again(), []
        except LayerlineError as error:
            warnings = [Text(escape_controls(f"Out of date: {error}"), "red")]


def _rendered(console: Console, shown: Group) -> str:
    with console.capture() as capture:
        console.print(shown)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
