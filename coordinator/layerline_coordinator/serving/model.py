"""What the coordinator takes from a model's header, and from the files supplied with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerline.models.draft_model import checked_draft, draft_errors
from layerline.models.layout import Layer
from layerline.models.profile import ModelProfile, profile_of
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelLocation
from layerline.sources.model_reader import read_model_header, read_supplied
from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.parsers.base import OutputFormat
from layerline_coordinator.parsers.detection import detect_output_format
from layerline_coordinator.serving.sampling_defaults import read_sampling_defaults
from layerline_coordinator.tokenizer.process_client import TokenizerClient, open_tokenizer


@dataclass(frozen=True)
class Model:
    """One revision's tokenizer, chat template, output format and profile. It holds no weights."""

    name: str
    revision: str
    profile: ModelProfile
    tokenizer: TokenizerClient
    template: ChatTemplate
    output_format: OutputFormat
    layers: Sequence[Layer]
    sampling_defaults: Mapping[str, float]


def open_model(location: ModelLocation) -> Model:
    """Reads the model's header and supplied files, and builds its tokenizer. Call it in a thread."""
    header = read_model_header(location, vocabulary=True)
    architecture = read_architecture(header)
    draft = None
    if location.draft:
        with draft_errors():
            draft = checked_draft(header, read_model_header(location.draft, vocabulary=True))
    profile = profile_of(architecture, location.options, draft)
    profile = profile.with_tables_in_place() if location.is_local else profile
    supplied = read_supplied(location)
    tokenizer = open_tokenizer(header.metadata, supplied, profile.vocabulary)
    if tokenizer.warning:
        profile = profile.model_copy(update={"notes": (*profile.notes, tokenizer.warning)})
    template = ChatTemplate(header.metadata, tokenizer, supplied)
    template, output_format = detect_output_format(template, tokenizer)
    layers, defaults = architecture.blocks, read_sampling_defaults(header.metadata)
    return Model(
        location.name, location.revision, profile, tokenizer, template, output_format, layers, defaults
    )
