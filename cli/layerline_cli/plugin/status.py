"""`status`, which prints the view of a resource once or keeps it current."""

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
        console.width = UNBOUNDED  # Lines are not wrapped, so that grep finds whole names and messages.
    with closing(LoadScraper(resource.kubectl)) as scraper:
        views = _views(resource, scraper, console)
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


def _views(resource: Resource, scraper: LoadScraper, console: Console) -> Iterator[Group]:
    """Yields a view at each poll, even while the API server is away, when a watch is most wanted."""
    warnings: list[Text] = []
    while True:
        replicas = resource.status.get("replicaStatuses", ())
        loads = scraper.read([replica["coordinator"] for replica in replicas if "coordinator" in replica])
        yield Group(*warnings, view(resource, loads, console))
        time.sleep(POLL_SECONDS)
        try:
            resource, warnings = resource.reread(), []
        except LayerlineError as error:
            warnings = [Text(escape_controls(f"Out of date: {error}"), "red")]


def _rendered(console: Console, shown: Group) -> str:
    with console.capture() as capture:
        console.print(shown)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
