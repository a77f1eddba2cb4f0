"""Turns the sizes, the manifest or the cluster.toml that `layerline plan` is given into shards to plan on."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from layerline.control.desired_state import Member
from layerline.control.device_workers import DeviceWorkers
from layerline.control.link_surveys import Surveyor
from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.fit_check import PodOutline
from layerline.planner.memory_requests import choose_requests
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.plan import MAX_SHARDS
from layerline.quantity import parse_bytes, quantity_value
from layerline.rpc import tls
from layerline.rpc.clients import describe_shard
from layerline.rpc.link_probe import survey_as_coordinator
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.shards import ShardGroup
from layerline_cli.commands.assumed_shards import MOST_CORES, assumed_cpu, described_shard
from layerline_cli.commands.manifest_file import read_specs
from layerline_cli.local.config import read_config


@dataclass(frozen=True)
class PlanInput:
    """A model and the shards to plan it on. With a `spec`, the shards are derived from that later."""

    model: str
    shards: Sequence[Candidate]
    limits: Limits
    spec: InferenceClusterSpec | None = None
    probed: bool = False


def plan_inputs(model: str | None, sizes: Sequence[str], file: Path | None) -> list[PlanInput]:
    if file and sizes:
        raise LayerlineError("InvalidSpec", "give either --shard or --file, not both")
    if file and file.suffix.lower() == ".toml":
        config = read_config(model, file)
        tls.use(config.tls_dir)
        serving = config.remote[: len(config.remote) - config.spares]
        return [PlanInput(config.model, asyncio.run(_probe(serving)), Limits(), probed=True)]
    if file:
        return list(_from_manifests(model, file))
    if not model or not 0 < len(sizes) <= MAX_SHARDS:
        raise LayerlineError("InvalidSpec", f"give a model and 1 to {MAX_SHARDS} of --shard SIZE, or --file")
    return [PlanInput(model, [described_shard(f"shard-{i}", size) for i, size in enumerate(sizes)], Limits())]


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


def _from_manifests(model: str | None, file: Path) -> Iterator[PlanInput]:
    """Yields each resource without its shards, since their memory may depend on the model."""
    for spec in read_specs(file):
        for group in spec.shards:
            _check_foreseeable(group)
        yield PlanInput(model or spec.model.uri, (), spec.planner_limits(), spec)


def _check_foreseeable(group: ShardGroup) -> None:
    """Refuses a group whose memory or speed cannot be told from a manifest."""
    if group.wants_gpu:
        raise LayerlineError(
            "InvalidSpec",
            f"a manifest does not say how much memory the group {group.name} will find (on its GPU); "
            "use --shard SIZE,gpu=SIZE",
        )
    cpu = group.resources.limits.get("cpu") if group.resources else None
    if cpu is not None and not 0 < quantity_value(cpu) < MOST_CORES:
        raise LayerlineError("InvalidSpec", f"the group {group.name} has the CPU limit {str(cpu)!r}")


def chosen_requests(spec: InferenceClusterSpec, profile: ModelProfile, limits: Limits) -> dict[str, int]:
    """Returns the memory that the operator would request for each group that sets none."""
    own = {group.name: group.shard_resources for group in spec.shards}
    pods = [
        PodOutline(f"{g.name}-{i}", g.name, own[g.name].request, g.pin, cores=own[g.name].cores)
        for g in spec.shards
        for i in range(g.count)
    ]
    needs = choose_requests(profile, pods, limits, spec.limits.max_input_tokens)
    return {name: min(needed, own[name].limit or needed) for name, needed in needs.items()}


def pods_of(spec: InferenceClusterSpec, requests: Mapping[str, int]) -> list[Candidate]:
    shards, storage = [], spec.cache.storage
    disk = 0 if storage.type == "None" else parse_bytes(storage.size or UNKNOWN_CAPACITY)
    for group in spec.shards:
        own = group.shard_resources
        memory, cores = own.request or requests[group.name], own.cores or 1.0
        shards += [
            replace(assumed_cpu(f"{group.name}-{i}", memory, cores), pin=group.pin, disk=disk)
            for i in range(group.count)
        ]
    return shards
