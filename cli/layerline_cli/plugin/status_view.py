"""Lays a resource and its load out for a terminal. Strings go through `_text`, and so are no markup."""

from collections.abc import Iterator, Mapping

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from layerline.protocol.plan import LayerRange
from layerline.quantity import format_bytes
from layerline_cli.plugin.live_metrics import Load
from layerline_cli.plugin.resource import Document, Resource
from layerline_cli.plugin.rollout import progress_of
from layerline_cli.plugin.terminal import escape_controls

UNBOUNDED = 1000  # This is a width in columns.
# Each gives the layer map's cells and whether nodes are shown. The first that fits the terminal is taken.
_LAYOUTS = ((16, True), (8, True), (8, False))
_COLOURS = {"Ready": "green", "Healthy": "green", "Failed": "red"}


def view(resource: Resource, loads: Mapping[str, Load | str], console: Console) -> Group:
    parts: list[RenderableType] = [_summary(resource)]
    for replica in resource.status.get("replicaStatuses", ()):
        shards = [
            shard for shard in resource.status.get("shards", ()) if shard["replica"] == replica["index"]
        ]
        load = loads.get(replica.get("coordinator", ""))
        parts += [_text(""), _heading(replica, load)]
        if shards:
            parts.append(_fitted(shards, load if isinstance(load, Load) else None, console))
    return Group(*parts)


def _text(words: object, style: str = "") -> Text:
    return Text(escape_controls(str(words)), style)


def _state(name: str) -> Text:
    return _text(name, _COLOURS.get(name, "yellow"))


def _summary(resource: Resource) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(_text(resource.name, "bold"), _state(resource.status.get("phase", "Pending")))
    for label, words in _facts(resource):
        grid.add_row(_text(label, "dim"), _text(words))
    return grid


def _facts(resource: Resource) -> Iterator[tuple[str, str]]:
    status = resource.status
    if resource.trouble:
        yield "Not ready", resource.trouble
    if "model" in status:
        yield "Model", status["model"] + (f", context {status['context']:,}" if "context" in status else "")
    if "endpoint" in status:
        yield "Endpoint", status["endpoint"]
    if "rollout" in status:
        yield "Rollout", progress_of(resource)
    if "progress" in status:
        yield "Progress", status["progress"]
    for note in status.get("notes", ()):
        yield "Note", note
    for shard in status.get("shards", ()):
        if layers := shard.get("hostExperts"):
            yield (
                "Host experts",
                f"{shard['name']}: those of {len(layers)} layers, in {shard['plannedHostMemory']}",
            )


def _heading(replica: Document, load: Load | str | None) -> Text:
    parts = [_text(f"Replica {replica['index']}", "bold"), _state(replica["phase"])]
    if replica.get("reason", replica["phase"]) != replica["phase"]:
        parts.append(_text(replica["reason"]))
    if isinstance(load, Load):
        parts.append(
            _text(f"{load.running} running, {load.waiting} waiting, KV pool {load.kv_used:.0%} used")
        )
    elif load:
        parts.append(_text(f"load unknown: {load}", "dim"))
    return _text("  ").join(parts)


def _fitted(shards: list[Document], load: Load | None, console: Console) -> Table:
    marks = ("#", ".") if console.options.ascii_only else ("█", "·")
    for cells, nodes in _LAYOUTS:
        table = _table(shards, load, marks, cells, nodes)
        if console.measure(table, options=console.options.update_width(UNBOUNDED)).maximum <= console.width:
            break
    return table


def _table(
    shards: list[Document], load: Load | None, marks: tuple[str, str], cells: int, nodes: bool
) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in ("SHARD", *["NODE"] * nodes, "LAYERS", "MEMORY", "STEP", "HEALTH"):
        table.add_column(title, overflow="fold")
    layer_ranges = {shard["name"]: LayerRange(**shard["layers"]) for shard in shards if "layers" in shard}
    total = max((layers.end for layers in layer_ranges.values()), default=0)
    times = {
        name: seconds for name, seconds in (load.step_seconds if load else {}).items() if name in layer_ranges
    }
    slowest = max(times.values()) if times and len(set(layer_ranges.values())) > 1 else None
    for shard in shards:
        name = shard["name"]
        step = _text(f"{1000 * times[name]:.1f} ms" if name in times else "")
        table.add_row(
            _text(name),
            *[_text(shard.get("node", ""))] * nodes,
            _layer_map(layer_ranges[name], total, marks, cells)
            if name in layer_ranges
            else _text("none", "dim"),
            _text(_memory(shard, load)),
            step + _text(" slowest", "yellow") if slowest and times.get(name) == slowest else step,
            _state(shard.get("health", "Starting")),
        )
    return table


def _layer_map(layers: LayerRange, total: int, marks: tuple[str, str], cells: int) -> Text:
    start = min(round(cells * layers.start / total), cells - 1)
    end = max(round(cells * layers.end / total), start + 1)
    held, other = marks
    return Text.assemble(
        (other * start, "dim"),
        (held * (end - start), "cyan"),
        (other * (cells - end), "dim"),
        f" {layers}",
    )


def _memory(shard: Document, load: Load | None) -> str:
    if load and (name := shard["name"]) in load.memory:
        limit = int(load.memory_limits[name])
        return f"{load.memory[name] / max(limit, 1):.0%} of {format_bytes(limit)}"
    if "plannedMemory" in shard:
        return f"{shard['plannedMemory']} planned"
    return ""
