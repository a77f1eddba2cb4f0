"""Passes a URI of any kind to the module that finds its files."""

from pathlib import Path

from layerline.errors import LayerlineError
from layerline.sources.disk.local_file import open_parts
from layerline.sources.options import SourceOptions
from layerline.sources.origins.found_files import FoundFiles, only_model
from layerline.sources.origins.oci_registry import find_in_registry
from layerline.sources.origins.web import find_on_web
from layerline.sources.status import OnProgress
from layerline.sources.uri import ClaimFile, HubModel, LocalFile, ModelUri, OciArtifact, S3Object, WebFile


def find(uri: ModelUri, progress: OnProgress, options: SourceOptions, *, folders: bool = True) -> FoundFiles:
    """Finds the files that a URI names. It reads no weights, unless they must first be converted.

    With `folders`, a path to a folder means the one model in it.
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

            return find_on_hub(uri, progress, options)


def _find_on_disk(path: Path, folders: bool) -> FoundFiles:
    try:
        if folders and path.is_dir():
            path /= only_model([file.name for file in path.iterdir()], str(path))
    except OSError as error:
        raise LayerlineError("ModelNotFound", f"cannot read {path}: {error.strerror}") from None
    return FoundFiles(open_parts(path))
