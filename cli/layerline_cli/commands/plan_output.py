"""Prints a plan of `layerline plan`, for people or as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from layerline.planner.expected_speed import Speed
from layerline.planner.layout import Layout
from layerline.protocol.plan import PAGE_TOKENS
from layerline.quantity import format_bytes
from layerline_cli.commands.assumed_shards import (
    CORE_BYTES_PER_SECOND,
    CORE_MACS_PER_SECOND,
    GPU_BYTES_PER_SECOND,
    GPU_MACS_PER_SECOND,
    INTEGRATED_BYTES_PER_SECOND,
    MACHINE_BYTES_PER_SECOND,
    UPLOAD_BYTES_PER_SECOND,
)


@dataclass(frozen=True)
class PlanReport:
    """All that is told of a model that fits."""

    layout: Layout  # with a placement for each shard, even under tensor parallelism
    speed: Speed
    probed: bool  # whether the shards' speeds were measured
    requests: Mapping[str, int]  # the memory that the operator would choose, by group
    notes: Sequence[str]


def format_rate(tokens_per_second: float) -> str:
    """Rounds to two digits, since an estimate has no more."""
    return f"{float(f'{tokens_per_second:.2g}'):,.10g}"


def _print_speed(report: PlanReport) -> None:
    speed = report.speed
    print(
        f"One client can expect about {format_rate(speed.decode)} tokens a second, reading "
        f"{format_bytes(speed.token_bytes)} for each, and {format_rate(speed.prefill)} in the prefill of "
        f"{speed.prompt_tokens:,} tokens."
    )
    if report.probed:
        print("That is worked out from the shards' probes, and leaves out attention and speculation.")
        return
    print(
        "That is a guess, since no machine was measured: unless described otherwise, a shard has one core, "
        f"which does {CORE_MACS_PER_SECOND / 1e9:g} billion multiplications and reads "
        f"{CORE_BYTES_PER_SECOND / 1e9:g} GB a second. A shard's cores together read at most "
        f"{MACHINE_BYTES_PER_SECOND / 1e9:g} GB. It leaves out links, attention and speculation."
    )
    if _has_gpu(report.layout):
        print(
            f"A GPU does {GPU_MACS_PER_SECOND / 1e12:g} trillion multiplications a second, is sent "
            f"{UPLOAD_BYTES_PER_SECOND / 1e9:g} GB, and reads {GPU_BYTES_PER_SECOND / 1e9:g} GB, or "
            f"{INTEGRATED_BYTES_PER_SECOND / 1e9:g} GB of shared memory."
        )


def _has_gpu(layout: Layout) -> bool:
    return any(placed.layers and placed.shard.device != "cpu" for placed in layout.placements)


def as_document(model: str, report: PlanReport) -> dict[str, Any]:
    layout, speed = report.layout, report.speed
    return {
        "model": model,
        "context": layout.sizing.context,
        "cache_tokens": layout.sizing.pages * PAGE_TOKENS,
        "window_cache_tokens": layout.sizing.window_pages * PAGE_TOKENS,
        "state_slots": layout.sizing.state_slots,
        "mtp": layout.sizing.mtp,
        "step_tokens": layout.sizing.step_tokens,
        "step_rows": layout.sizing.step_rows,
        "shards": [
            {
                "name": placed.shard.name,
                "layers": placed.layers and placed.layers.model_dump(),
                "memory": placed.memory and placed.memory.model_dump() | {"total": placed.memory.total},
                "host_experts": placed.host_experts,
                "disk": placed.disk_bytes,
                "available": placed.shard.capacity,
                "step_seconds": placed.seconds if report.probed else None,
            }
            for placed in layout.placements
        ],
        "notes": report.notes,
        "memory_requests": report.requests,
        "speed": {
            "decode_tokens_per_second": speed.decode,
            "prefill_tokens_per_second": speed.prefill,
            "prompt_tokens": speed.prompt_tokens,
            "bytes_per_token": speed.token_bytes,
            "probed": report.probed,
        },
    }


def print_report(model: str, report: PlanReport) -> None:
    _print_table(model, report.layout)
    for group, request in report.requests.items():
        print(f"The group {group} sets no memory, so its pods will request {format_bytes(request)}.")
    _print_speed(report)
    print(*(f"Note: {note}\n" for note in report.notes), sep="", end="")


def _print_table(model: str, layout: Layout) -> None:
    pool = layout.sizing.pages * PAGE_TOKENS
    print(f"{model} fits, with a context of {layout.sizing.context:,} tokens and a KV pool of {pool:,}.")
    if layout.sizing.window_pages:
        print(f"Its sliding windows have a pool of {layout.sizing.window_pages * PAGE_TOKENS:,} tokens.")
    if layout.sizing.state_slots:
        print(f"It has {layout.sizing.state_slots:,} slots of recurrent state, which count as KV below.")
    if layout.sizing.mtp:
        print("The last stage also has its multi-token prediction head, which proposes draft tokens.")
    if _has_gpu(layout):
        print(
            f"A step has up to {layout.sizing.step_rows} sequences and {layout.sizing.step_tokens:,} tokens."
        )
    table = Table("SHARD", "LAYERS", "WEIGHTS", "KV", "TOTAL", "AVAILABLE", box=None, pad_edge=False)
    for placed in layout.placements:
        memory = placed.memory
        sizes = (memory.weights, memory.kv, memory.total) if memory else (0, 0, placed.shard.process)
        cells = map(format_bytes, (*sizes, max(0, placed.shard.capacity)))
        table.add_row(placed.shard.name, str(placed.layers or "none"), *cells)
    Console(markup=False, emoji=False).print(table)
    for placed in layout.placements:
        if (host := placed.shard.host) and placed.memory and placed.host_experts:
            print(
                f"{placed.shard.name} keeps the routed experts of {len(placed.host_experts)} layers in host "
                f"memory, in {format_bytes(placed.memory.host)} of {format_bytes(host.capacity)} available."
            )
        if placed.disk_bytes:
            print(
                f"{placed.shard.name} also keeps {format_bytes(placed.disk_bytes)} of n-gram tables on disk."
            )
