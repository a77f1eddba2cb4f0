"""Makes a GGUF of a hub repository that has only safetensors."""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from tqdm import tqdm

from layerline.convert.conversion import (
    CONVERTER_VERSION,
    QUANTIZATIONS,
    check_convertible,
    convert,
    lowest_version,
)
from layerline.errors import LayerlineError
from layerline.location import CONVERSION_VALIDATOR
from layerline.sources.cache import cache_folder, require_space
from layerline.sources.cached_file import CachedFile, forget, keep, open_cached
from layerline.sources.found import Found
from layerline.sources.held_file import OpenFile
from layerline.sources.options import SourceOptions
from layerline.sources.status import OnProgress
from layerline.sources.uri import HubModel, model_name

_DEFAULT_QUANTIZATION = "Q8_0"
_GENERATION_CONFIG = "generation_config.json"
_SMALL_FILES = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.(jinja|json)"
)
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_BYTES_PER_WEIGHT = {"Q4_0": 0.7, "Q8_0": 1.1}  # with an allowance for the tensors that stay wider


def has_safetensors(files: Sequence[str]) -> bool:
    return any(map(_WEIGHT_FILES.fullmatch, files))


def converted(
    model: HubModel,
    commit: str,
    files: Sequence[str],
    progress: OnProgress,
    api: hf.HfApi,
    options: SourceOptions,
    explained: Callable[[], contextlib.AbstractContextManager[None]],
) -> Found:
    """`explained` turns the hub library's errors into ours, for a repair that comes after this call."""
    quantization = (model.quantization or _DEFAULT_QUANTIZATION).upper()
    if quantization not in QUANTIZATIONS:
        raise LayerlineError(
            "UnsupportedModel",
            f"{model.repository} has no {quantization} file, "
            f"and its safetensors convert only to {', '.join(QUANTIZATIONS)}",
        )
    convert_as = partial(_converted, model, commit, files, progress, api, options, explained, quantization)
    version = _chosen_version(model, commit, files, api, options, quantization)
    found = convert_as(version)
    (made,) = found.files
    if version > 1 and options.digest and isinstance(made, CachedFile) and made.digest != options.digest:
        return convert_as(1)  # The digest may have been taken of that one.
    return found


def _chosen_version(
    model: HubModel,
    commit: str,
    files: Sequence[str],
    api: hf.HfApi,
    options: SourceOptions,
    quantization: str,
) -> int:
    """A pin keeps its version. So does a conversion in the cache, unless it is known to lack something."""
    versions = range(CONVERTER_VERSION, 0, -1)
    for version in versions:
        if (options.pinned or "").partition("~")[0] == f"{commit}/{quantization}.v{version}":
            return version
    folder = cache_folder("models") / model.repository / commit
    kept = [version for version in versions if (folder / f"{quantization}.v{version}.gguf").exists()]
    if _GENERATION_CONFIG not in files:
        return max(kept, default=1)
    config = hf.try_to_load_from_cache(model.repository, _GENERATION_CONFIG, revision=commit)
    if kept and not (isinstance(config, str) and os.access(folder, os.W_OK)):
        return max(kept)
    if isinstance(config, str):
        _drop_if_damaged(Path(config), lambda *_: None)
    config = hf.hf_hub_download(
        model.repository, _GENERATION_CONFIG, revision=commit, endpoint=api.endpoint, token=api.token
    )
    return max([*kept, lowest_version(Path(config).parent)])


def _converted(
    model: HubModel,
    commit: str,
    files: Sequence[str],
    progress: OnProgress,
    api: hf.HfApi,
    options: SourceOptions,
    explained: Callable[[], contextlib.AbstractContextManager[None]],
    quantization: str,
    version: int,
) -> Found:
    content = f"{commit}/{quantization}.v{version}"
    target = cache_folder("models") / model.repository / f"{content}.gguf"

    def inputs() -> dict[str, Path]:
        kept = {file: hf.try_to_load_from_cache(model.repository, file, revision=commit) for file in files}
        return {file: Path(path) for file, path in kept.items() if isinstance(path, str)}

    def reopen() -> CachedFile:
        with explained():
            return opened(lambda *_: None)

    def opened(progress: OnProgress) -> CachedFile:
        needed = {"config.json", *filter(_WEIGHT_FILES.fullmatch, files)}
        is_cheap = needed <= inputs().keys() and os.access(target.parent, os.W_OK)
        # First with no lock, which a read-only cache would not give.
        if file := open_cached(target, progress, reopen, can_remake_cheaply=is_cheap):
            return file
        before = _identity(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if _identity(target) != before and (file := open_cached(target, progress, reopen)):
                return file  # Another process has made it meanwhile.
            for abandoned in target.parent.glob(f"{target.name}.*.partial"):
                abandoned.unlink()
            forget(target)
            _make(target, quantization, version, model, commit, files, progress, api, options)
            return keep(target, progress, reopen)

    made = opened(progress)
    made.validator = f'{CONVERSION_VALIDATOR}{made.digest}"'
    return Found([made], content, disk_bytes=made.size + sum(p.stat().st_size for p in inputs().values()))


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        info = path.stat()
        return info.st_ino, info.st_ctime_ns
    return None


def _make(
    target: Path,
    quantization: str,
    version: int,
    model: HubModel,
    commit: str,
    files: Sequence[str],
    progress: OnProgress,
    api: hf.HfApi,
    options: SourceOptions,
) -> None:
    class Meter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(
                total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO()
            )

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress("Downloading", int(self.n), int(self.total or 0))

    def download(pattern: re.Pattern[str], **extra: Any) -> list[Any]:
        fetch = partial(
            hf.hf_hub_download, revision=commit, endpoint=api.endpoint, token=api.token, tqdm_class=Meter
        )
        return [fetch(model.repository, file, **extra) for file in filter(pattern.fullmatch, files)]

    for file in files:
        kept = hf.try_to_load_from_cache(model.repository, file, revision=commit)
        if isinstance(kept, str) and (_SMALL_FILES.fullmatch(file) or _WEIGHT_FILES.fullmatch(file)):
            _drop_if_damaged(Path(kept), progress)
    if "config.json" not in files:
        raise LayerlineError("InvalidModel", f"{model.repository} has safetensors but no config.json")
    folder = Path(download(_SMALL_FILES)[0]).parent
    check_convertible(folder)
    weights = download(_WEIGHT_FILES, dry_run=True)
    needs = {
        folder: sum(file.file_size for file in weights if file.will_download),
        target.parent: _converted_size(folder, sum(file.file_size for file in weights), quantization),
    }
    require_space(needs, options, "downloading and converting the model")
    download(_WEIGHT_FILES)
    convert(
        folder,
        target,
        quantization,
        name=model_name(model),
        version=version,
        progress=partial(progress, "Converting"),
    )


def _drop_if_damaged(link: Path, progress: OnProgress) -> None:
    """The hub's library never checks its cache, but names each file there by its SHA-256 or by Git's hash."""
    name = link.readlink().name if link.is_symlink() else ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", name):
        return
    file, done = OpenFile(link), 0
    hashed = hashlib.sha256() if len(name) == 64 else hashlib.sha1(b"blob %d\0" % file.size)
    for chunk in file.read(0, file.size):
        hashed.update(chunk)
        progress("Hashing", done := done + len(chunk), file.size)
    if hashed.hexdigest() != name:
        link.resolve().unlink()
        link.unlink()


def _converted_size(folder: Path, stored_bytes: int, quantization: str) -> int:
    """An estimate, since the tensors' shapes are in the files that are yet to be downloaded."""
    config = json.loads((folder / "config.json").read_bytes())
    width = 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2
    return int(stored_bytes / width * _BYTES_PER_WEIGHT.get(quantization, 2))
