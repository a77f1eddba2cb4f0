"""`layerline plan`, which prints how a model would be split without loading it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.models.gguf_header import Header
from layerline.models.layout import Architecture
from layerline.models.profile import ModelProfile, profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.expected_speed import Speed, expected_speed
from layerline.planner.layout import Layout, Placement, plan_layout
from layerline.planner.tp_groups import as_candidates, form_tp_groups, no_tp_group_error
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.model_location import ModelOptions
from layerline.sources.options import SourceOptions
from layerline.sources.uri import ClaimFile, parse_file_uri, parse_uri, without_secrets
from layerline.spec.model import Model
from layerline_cli.commands.plan_inputs import PlanInput, chosen_requests, plan_inputs, pods_of
from layerline_cli.commands.plan_output import PlanReport, as_document, print_report
from layerline_cli.commands.smaller_quantization import advice_on_quantizations
from layerline_cli.flags import ModelOptionFlags, SourceFlags
from layerline_cli.local.model_source import ModelHeaders, read_model_headers
from layerline_cli.progress import say


@dataclass(frozen=True)
class _Planner:
    """Plans any quantisation of a model on the same machines, and under the same settings."""

    machines: PlanInput
    limits: Limits
    options: ModelOptions
    draft: Architecture | None

    def plan(self, header: Header) -> PlanReport:
        profile = self._profile(header)
        shards, requests = self._shards(profile)
        layout, speed = _planned(profile, shards, self.limits)
        return PlanReport(layout, speed, self.machines.probed, requests, profile.notes_under(layout.sizing))

    def room(self, header: Header) -> int:
        """Returns the memory that the shards have together, beside their processes."""
        shards, _ = self._shards(profile := self._profile(header))
        hosts = [shard.host.capacity for shard in shards if shard.host and profile.experts]
        return sum(max(0, room) for room in (*hosts, *(shard.capacity - shard.process for shard in shards)))

    def _profile(self, header: Header) -> ModelProfile:
        profile, spec = profile_of(read_architecture(header), self.options, self.draft), self.machines.spec
        return profile.under(spec.engine_options()) if spec else profile

    def _shards(self, profile: ModelProfile) -> tuple[Sequence[Candidate], dict[str, int]]:
        """Returns the shards, and the memory that the operator would choose for groups that set none."""
        if not (spec := self.machines.spec):
            return self.machines.shards, {}
        requests = chosen_requests(spec, profile, self.limits)
        return pods_of(spec, requests), requests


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
    for given in plan_inputs(model, sizes, file):
        spec, name = given.spec, without_secrets(given.model)
        origin = _with_manifest(source.options(), given.model, spec.model) if spec else source.options()
        vocabulary = bool(origin.supplied or origin.template_text)
        headers = read_model_headers(given.model, origin, vocabulary=vocabulary, convert=False)
        if headers.supplied:
            _check_supplied(headers, read_architecture(headers.header).vocabulary)
        limits = given.limits.model_copy(update=flags.model_dump(exclude_unset=True))
        api = spec.api_settings() if spec else ApiSettings()
        limits = limits.with_batch_limits(api.model_copy(update={"batch_size": batch_size or api.batch_size}))
        planner = _Planner(
            given, limits, model_options.over(spec.model_options() if spec else None), headers.draft
        )
        try:
            report = planner.plan(headers.header)
        except LayerlineError as refusal:
            if refusal.reason != "ModelDoesNotFit":
                raise
            advice = advice_on_quantizations(
                given.model, headers, origin, planner.room(headers.header), planner.plan
            )
            raise LayerlineError(refusal.reason, f"{refusal}. {advice}") from None
        if as_json:
            print(json.dumps(as_document(name, report)))
        else:
            print_report(name, report)


def _planned(profile: ModelProfile, shards: Sequence[Candidate], limits: Limits) -> tuple[Layout, Speed]:
    """Returns a layout with a placement for each shard, even under tensor parallelism, and its speed."""
    if profile.ranks == 1:
        layout = plan_layout(profile, shards, limits)
        return layout, expected_speed(profile, layout)
    if not (groups := form_tp_groups(shards, profile.ranks)):
        raise no_tp_group_error(profile.ranks, len(shards))
    layout, unplaced = plan_layout(profile, as_candidates(groups), limits), {s.name: s for s in shards}
    placed = [replace(p, shard=unplaced.pop(name)) for p in layout.placements for name in p.shard.names]
    idle = [Placement(shard, None, None) for shard in unplaced.values()]
    return replace(layout, placements=(*placed, *idle)), expected_speed(profile, layout)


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
