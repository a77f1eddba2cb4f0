"""Passes a URI of any kind to the module that finds its files."""

import os
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.sources.disk.local_file import open_parts
from layerline.sources.options import SourceOptions
from layerline.sources.origins.found_files import FoundFiles, only_model
from layerline.sources.origins.oci_registry import find_in_registry, quantizations_in_registry
from layerline.sources.origins.other_quantizations import Quantization, in_nearby_folders
from layerline.sources.origins.web import find_on_web
from layerline.sources.status import OnProgress
from layerline.sources.uri import ClaimFile, HubModel, LocalFile, ModelUri, OciArtifact, S3Object, WebFile


def find(
    uri: ModelUri, progress: OnProgress, options: SourceOptions, *, folders: bool = True, convert: bool = True
) -> FoundFiles:
    """Finds the files that a URI names. It reads no weights, unless they must first be converted.

    With `folders`, a path to a folder means the one model in it. Without `convert`, the result for
    safetensors is hollow.
    """
    options.check(uri)
    match uri:
        case LocalFile():
            return _find_on_disk(uri.path, folders)
        case ClaimFile():
            if options.claim_root is None:
                raise LayerlineError(
                    "InvalidSpec", "a pvc:// file can be read only inside Kubernetes; give its path"
                )
            return _find_on_disk(options.claim_root / uri.claim / uri.path, folders)
        case WebFile():
            return find_on_web(uri, options.credentials)
        case OciArtifact():
            return find_in_registry(uri, options)
        case S3Object():
            # botocore is slow to import, so only this kind of URI loads it.
            from layerline.sources.origins.s3 import find_in_bucket

            return find_in_bucket(uri, options)
        case HubModel():
            # The hub's library and the converter are slow to import too.
            from layerline.sources.origins.hugging_face import find_on_hub

            return find_on_hub(uri, progress, options, convert=convert)


def list_quantizations(uri: ModelUri, name: str, size: int, options: SourceOptions) -> list[Quantization]:
    """Lists the quantisations that go by the same name in the same place, and reads none of them.

    `name` is that of the first file that `find` gave for the URI, and `size` that of all of them.
    """
    match uri:
        case LocalFile():
            folder = os.path.abspath(uri.path if uri.path.is_dir() else uri.path.parent)  # noqa: PTH100
            found = in_nearby_folders(folder.rstrip("/") + "/", name, _list_on_disk)
            return [Quantization(*pair) for pair in found.items()]
        case OciArtifact():
            return quantizations_in_registry(uri, name, options)
        case S3Object():
            from layerline.sources.origins.s3 import quantizations_in_bucket

            return quantizations_in_bucket(uri, name, options)
        case HubModel():
            from layerline.sources.origins.hugging_face import quantizations_on_hub

            return quantizations_on_hub(uri, name, size, options)
    raise LayerlineError("InvalidSpec", "its server has no listing")


def _list_on_disk(folder: str) -> tuple[dict[str, int], list[str]]:
    try:
        paths = sorted(Path(folder).iterdir())
        sizes = {
            path.name: path.stat().st_size for path in paths if path.suffix == ".gguf" and path.is_file()
        }
        return sizes, [path.name for path in paths if path.is_dir()]
    except OSError as error:
        raise LayerlineError("ModelNotFound", f"cannot read {folder}: {error.strerror}") from None


def _find_on_disk(path: Path, folders: bool) -> FoundFiles:
    try:
        if folders and path.is_dir():
            path /= only_model([file.name for file in path.iterdir()], str(path))
    except OSError as error:
        raise LayerlineError("ModelNotFound", f"cannot read {path}: {error.strerror}") from None
    return FoundFiles(open_parts(path))
