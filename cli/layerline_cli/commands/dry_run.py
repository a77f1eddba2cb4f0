"""`layerline plan`, which prints how a model would be split without loading it."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from layerline.control.desired_state import Member
from layerline.control.device_workers import DeviceWorkers
from layerline.control.link_surveys import Surveyor
from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile, profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.fit_check import PodOutline
from layerline.planner.layout import Layout, Placement, plan_layout
from layerline.planner.memory_model import headroom
from layerline.planner.memory_requests import choose_requests
from layerline.planner.shard_capacity import candidates_from, likeness
from layerline.planner.tp_groups import as_candidates, form_tp_groups, no_tp_group_error
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.plan import MAX_SHARDS, PAGE_TOKENS
from layerline.quantity import format_bytes, parse_bytes, quantity_value
from layerline.rpc import tls
from layerline.rpc.clients import describe_shard
from layerline.rpc.link_probe import survey_as_coordinator
from layerline.sources.options import SourceOptions
from layerline.sources.uri import ClaimFile, parse_file_uri, parse_uri, without_secrets
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.model import Model
from layerline.spec.shards import ShardGroup
from layerline_cli.commands.manifest_file import read_specs
from layerline_cli.flags import ModelOptionFlags, SourceFlags
from layerline_cli.local.config import read_config
from layerline_cli.local.model_source import ModelHeaders, read_model_headers
from layerline_cli.progress import say

# These stand in for a probe. They are a blank shard's memory, and one AVX2 core's speed.
_PROCESS_BYTES = 180 << 20
_BYTES_PER_SECOND = 12e9
_MACS_PER_SECOND = 80e9


@dataclass(frozen=True)
class _PlanInput:
    """A model and the shards to plan it on. With a `spec`, the shards are derived from that later."""

    model: str
    shards: Sequence[Candidate]
    limits: Limits
    spec: InferenceClusterSpec | None = None
    probed: bool = False


def show_plans(
    model: str | None,
    sizes: Sequence[str],
    file: Path | None,
    flags: Limits,
    source: SourceFlags,
    model_options: ModelOptionFlags,
    *,
    batch_size: int | None,
    as_json: bool,
) -> None:
    """Prints a plan for the sizes, for a cluster.toml, or for each resource in a manifest."""
    for plan_input in _plan_inputs(model, sizes, file):
        spec, name = plan_input.spec, without_secrets(plan_input.model)
        source_options = (
            _with_manifest(source.options(), plan_input.model, spec.model) if spec else source.options()
        )
        headers = read_model_headers(
            plan_input.model,
            source_options,
            vocabulary=bool(source_options.supplied or source_options.template_text),
        )
        options = model_options.over(spec.model_options() if spec else None)
        profile = profile_of(read_architecture(headers.header), options, headers.draft)
        profile = profile.under(spec.engine_options()) if spec else profile
        if headers.supplied:
            _check_supplied(headers, profile.vocabulary)
        limits = plan_input.limits.model_copy(update=flags.model_dump(exclude_unset=True))
        api = spec.api_settings() if spec else ApiSettings()
        limits = limits.with_batch_limits(api.model_copy(update={"batch_size": batch_size or api.batch_size}))
        requests = _chosen_requests(spec, profile, limits) if spec else {}
        shards = _pods_of(spec, requests) if spec else plan_input.shards
        layout = _planned(profile, shards, limits)
        notes = profile.notes_under(layout.sizing)
        if as_json:
            extras = {"notes": notes, "memory_requests": requests}
            print(json.dumps(_as_document(name, layout, plan_input.probed) | extras))
        else:
            _print_table(name, layout)
            for group, request in requests.items():
                print(f"The group {group} sets no memory, so its pods will request {format_bytes(request)}.")
            print(*(f"Note: {note}\n" for note in notes), sep="", end="")


def _planned(profile: ModelProfile, shards: Sequence[Candidate], limits: Limits) -> Layout:
    """Returns a layout with a placement for each shard, even under tensor parallelism."""
    if profile.ranks == 1:
        return plan_layout(profile, shards, limits)
    if not (groups := form_tp_groups(shards, profile.ranks)):
        raise no_tp_group_error(profile.ranks, len(shards))
    layout, unplaced = plan_layout(profile, as_candidates(groups), limits), {s.name: s for s in shards}
    placed = [replace(p, shard=unplaced.pop(name)) for p in layout.placements for name in p.shard.names]
    return replace(
        layout, placements=(*placed, *(Placement(shard, None, None) for shard in unplaced.values()))
    )


def _check_supplied(headers: ModelHeaders, embeddings: int) -> None:
    """Raises if the supplied tokenizer or chat template cannot be used."""
    # These are slow to import, and few plans need them.
    from layerline_coordinator.chat_template.template import ChatTemplate
    from layerline_coordinator.tokenizer.tokenizer import Tokenizer

    tokenizer = Tokenizer(headers.header.metadata, headers.supplied, embeddings)
    ChatTemplate(headers.header.metadata, tokenizer, headers.supplied)


def _with_manifest(flags: SourceOptions, uri: str, model: Model) -> SourceOptions:
    """Fills in from the manifest what the flags leave open.

    If MODEL stands in for the manifest's model, it gets only the settings that can apply to it.
    """
    same_scheme = type(parse_uri(uri)) is type(parse_uri(model.uri))
    files, text = model.supplied_uris, model.template_text
    if flags.template_text is not None or "chat_template" in flags.supplied:
        files.pop("chat_template", None)
        text = flags.template_text
    files |= flags.supplied
    if claimed := [file for file in files.values() if isinstance(parse_file_uri(file), ClaimFile)]:
        # None of them is checked, since each may make sense only with the others.
        say(f"the supplied files are not checked, since {claimed[0]} can be read only inside Kubernetes")
        files, text = {}, None
    if flags.draft is None and (draft := model.draft):
        flags = replace(flags, draft=draft.uri, draft_digest=flags.draft_digest or draft.digest)
    # Anyone may have written the manifest, so its endpoint must not get this user's credentials.
    foreign = bool(same_scheme and model.endpoint and not flags.endpoint)
    return replace(
        flags,
        ambient_credentials=not foreign,
        digest=flags.digest or (model.digest if uri == model.uri else None),
        endpoint=flags.endpoint or (model.endpoint if same_scheme else None),
        region=flags.region or (model.region if same_scheme else None),
        supplied=files,
        template_text=text,
    )


def _plan_inputs(model: str | None, sizes: Sequence[str], file: Path | None) -> list[_PlanInput]:
    if file and sizes:
        raise LayerlineError("InvalidSpec", "give either --shard or --file, not both")
    if file and file.suffix.lower() == ".toml":
        config = read_config(model, file)
        tls.use(config.tls_dir)
        serving = config.remote[: len(config.remote) - config.spares]
        return [_PlanInput(config.model, asyncio.run(_probe(serving)), Limits(), probed=True)]
    if file:
        return list(_from_manifests(model, file))
    if not model or not 0 < len(sizes) <= MAX_SHARDS:
        raise LayerlineError("InvalidSpec", f"give a model and 1 to {MAX_SHARDS} of --shard SIZE, or --file")
    return [
        _PlanInput(
            model, [_assumed_shard(f"shard-{i}", parse_bytes(size)) for i, size in enumerate(sizes)], Limits()
        )
    ]


def _assumed_shard(name: str, limit: int, cores: float = 1.0) -> Candidate:
    speeds = cores * _BYTES_PER_SECOND, cores * _MACS_PER_SECOND
    capacity, threads = limit - headroom(limit), max(1, int(cores))
    return Candidate(
        name, capacity, _PROCESS_BYTES, *speeds, threads=threads, likeness=likeness("", limit, threads)
    )


async def _probe(members: Sequence[Member]) -> list[Candidate]:
    """Measures running shards and the links between them, as the control loop does."""
    device_workers = DeviceWorkers()
    device_workers.learn(
        members, {member.name: await describe_shard(member.address or "") for member in members}
    )
    members = device_workers.among(members)
    addresses = {member.name: member.address or "" for member in members}
    states = {name: await describe_shard(address) for name, address in addresses.items()}
    surveyor = Surveyor(survey_as_coordinator)
    await surveyor.measure(surveyor.due(list(addresses), 0), addresses, 0)
    shards = candidates_from(states, {member.name: member.pin for member in members}, None)
    return [replace(shard, links=surveyor.links.get(shard.name, {})) for shard in shards]


def _from_manifests(model: str | None, file: Path) -> Iterator[_PlanInput]:
    """Yields each resource without its shards, since their memory may depend on the model."""
    for spec in read_specs(file):
        for group in spec.shards:
            _check_foreseeable(group)
        yield _PlanInput(model or spec.model.uri, (), spec.planner_limits(), spec)


def _check_foreseeable(group: ShardGroup) -> None:
    """Refuses a group whose memory or speed cannot be told from a manifest."""
    if group.wants_gpu:
        raise LayerlineError(
            "InvalidSpec",
            f"a manifest does not say how much memory the group {group.name} will find (on its GPU); "
            "use --shard SIZE",
        )
    cpu = group.resources.limits.get("cpu") if group.resources else None
    if cpu is not None and not 0 < quantity_value(cpu) < 1e6:
        raise LayerlineError("InvalidSpec", f"the group {group.name} has the CPU limit {str(cpu)!r}")


def _chosen_requests(spec: InferenceClusterSpec, profile: ModelProfile, limits: Limits) -> dict[str, int]:
    """Returns the memory that the operator would request for each group that sets none."""
    own = {group.name: group.shard_resources for group in spec.shards}
    pods = [
        PodOutline(f"{g.name}-{i}", g.name, own[g.name].request, g.pin, cores=own[g.name].cores)
        for g in spec.shards
        for i in range(g.count)
    ]
    needs = choose_requests(profile, pods, limits, spec.limits.max_input_tokens)
    return {name: min(needed, own[name].limit or needed) for name, needed in needs.items()}


def _pods_of(spec: InferenceClusterSpec, requests: Mapping[str, int]) -> list[Candidate]:
    shards = []
    for group in spec.shards:
        own = group.shard_resources
        memory, cores = own.request or requests[group.name], own.cores or 1.0
        shards += [
            replace(_assumed_shard(f"{group.name}-{i}", memory, cores), pin=group.pin)
            for i in range(group.count)
        ]
    return shards


def _as_document(model: str, layout: Layout, probed: bool) -> dict[str, Any]:
    return {
        "model": model,
        "context": layout.sizing.context,
        "cache_tokens": layout.sizing.pages * PAGE_TOKENS,
        "window_cache_tokens": layout.sizing.window_pages * PAGE_TOKENS,
        "state_slots": layout.sizing.state_slots,
        "mtp": layout.sizing.mtp,
        "shards": [
            {
                "name": placed.shard.name,
                "layers": placed.layers and placed.layers.model_dump(),
                "memory": placed.memory and placed.memory.model_dump() | {"total": placed.memory.total},
                "available": placed.shard.capacity,
                "step_seconds": placed.seconds if probed else None,
            }
            for placed in layout.placements
        ],
    }


def _print_table(model: str, layout: Layout) -> None:
    pool = layout.sizing.pages * PAGE_TOKENS
    print(f"{model} fits, with a context of {layout.sizing.context:,} tokens and a KV pool of {pool:,}.")
    if layout.sizing.window_pages:
        print(f"Its sliding windows have a pool of {layout.sizing.window_pages * PAGE_TOKENS:,} tokens.")
    if layout.sizing.state_slots:
        print(f"It has {layout.sizing.state_slots:,} slots of recurrent state, which count as KV below.")
    if layout.sizing.mtp:
        print("The last stage also has its multi-token prediction head, which proposes draft tokens.")
    table = Table("SHARD", "LAYERS", "WEIGHTS", "KV", "TOTAL", "AVAILABLE", box=None, pad_edge=False)
    for placed in layout.placements:
        memory = placed.memory
        sizes = (memory.weights, memory.kv, memory.total) if memory else (0, 0, placed.shard.process)
        cells = map(format_bytes, (*sizes, max(0, placed.shard.capacity)))
        table.add_row(placed.shard.name, str(placed.layers or "none"), *cells)
    Console(markup=False, emoji=False).print(table)
