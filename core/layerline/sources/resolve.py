"""Pins a model's URI to one revision."""

from dataclasses import dataclass
from pathlib import Path

from layerline.architecture import read_architecture
from layerline.errors import LayerlineError
from layerline.sources.held_file import HeldFile, changed, read_file_header
from layerline.sources.hub import HubFile, find_on_hub
from layerline.sources.status import OnProgress
from layerline.sources.uri import ClaimFile, HubModel, ModelUri, model_name


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    revision: str
    content: HeldFile | HubFile


def resolve(
    uri: ModelUri,
    progress: OnProgress,
    *,
    pinned: str | None = None,
    endpoint: str | None = None,
    claim_root: Path | None = None,
) -> ResolvedModel:
    """With `pinned`, the revision that an earlier call returned, the result is those bytes or an error."""
    if isinstance(uri, HubModel):
        found = find_on_hub(uri, progress, pinned=pinned, endpoint=endpoint)
        content = found if isinstance(found, HubFile) else HeldFile(found.path, progress)
        return ResolvedModel(model_name(uri), found.revision, content)
    path = local_path(uri, claim_root)
    # Before hashing, so that a wrong file of many gigabytes is refused at once.
    read_architecture(read_file_header(path, vocabulary=False))
    held = HeldFile(path, progress)
    if pinned and held.digest != pinned:
        raise changed(path, pinned)
    return ResolvedModel(model_name(uri), held.digest, held)


def local_path(uri: ModelUri, claim_root: Path | None = None) -> Path:
    assert not isinstance(uri, HubModel)
    if not isinstance(uri, ClaimFile):
        return uri.path
    if claim_root is None:
        raise LayerlineError(
            "InvalidSpec", "a pvc:// model can be read only inside Kubernetes; give its path"
        )
    return claim_root / uri.claim / uri.path
