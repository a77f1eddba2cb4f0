"""Looks for the largest quantisation that fits, among those beside a model that does not."""

from collections.abc import Callable
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.models.gguf_header import Header
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.models.tensor_types import loaded_bytes
from layerline.quantity import format_bytes
from layerline.sources.options import SourceOptions
from layerline.sources.origins.dispatch import list_quantizations
from layerline.sources.uri import parse_uri
from layerline_cli.commands.plan_output import PlanReport, format_rate
from layerline_cli.local.model_source import ModelHeaders, read_model_headers


def advice_on_quantizations(
    model: str, own: ModelHeaders, options: SourceOptions, room: int, plan: Callable[[Header], PlanReport]
) -> str:
    """Returns a sentence that names the largest quantisation that `plan` accepts, or says why it names none.

    `room` is the shards' memory together. A file that cannot be within that is not read, and the others are
    tried from the largest down, since one may fail in whole layers where a larger one fits.
    """
    options = replace(options, digest=None, supplied={}, template_text=None, draft=None, draft_digest=None)
    try:
        listed = list_quantizations(parse_uri(model), own.name, own.size, options)
    except LayerlineError as error:
        return f"Other quantisations cannot be listed: {error}"
    smaller = sorted((one for one in listed if one.size < own.size), key=lambda one: -one.size)
    if not smaller:
        return "There is no smaller quantisation beside it"
    most, unread = room + _unloaded_bytes(own.header), []
    for candidate in (one for one in smaller if one.size <= most):
        try:
            headers = read_model_headers(candidate.uri, options, vocabulary=False, convert=False)
            if _outline(headers.header) != _outline(own.header):
                raise LayerlineError("InvalidModel", "it is another model")
            report = plan(headers.header)
        except LayerlineError as error:
            if error.reason != "ModelDoesNotFit":
                unread.append(f"{candidate.uri} ({error})")
            continue
        basis = "by the probes" if report.probed else "at a guess"
        return (
            f"The largest quantisation that fits is {candidate.uri}, of {format_bytes(headers.size)}, with a "
            f"context of {report.layout.sizing.context:,} tokens and, {basis}, "
            f"{format_rate(report.speed.decode)} tokens a second{_passed_over(unread)}"
        )
    return (
        f"No smaller quantisation beside it fits; the smallest is {smaller[-1].uri}, "
        f"of about {format_bytes(smaller[-1].size)}{_passed_over(unread)}"
    )


def _unloaded_bytes(header: Header) -> int:
    """Returns how much of the file needs no memory, such as an MTP head. A smaller file has no more of it."""
    profile = profile_of(read_architecture(header))
    held = sum(part.weight_bytes for part in (*profile.layers, profile.head))
    held += 0 if profile.tied else profile.embedding_bytes
    return max(0, sum(map(loaded_bytes, header.tensors.values())) - held)


def _outline(header: Header) -> object:
    """Returns what all quantisations of a model have in common."""
    model = read_architecture(header)
    return model.name, model.layers, model.hidden, model.vocabulary


def _passed_over(unread: list[str]) -> str:
    more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
    return f". That leaves out {unread[0]}{more}" if unread else ""
