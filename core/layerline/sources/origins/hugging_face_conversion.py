"""Makes a GGUF of a hub repository that has only safetensors."""

import contextlib
import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from tqdm import tqdm

from layerline.convert.conversion import (
    CONVERTER_VERSION,
    QUANTIZATIONS,
    check_convertible,
    convert,
    lowest_version,
    write_hollow,
)
from layerline.convert.safetensors_reader import WEIGHT_FILES, outline_checkpoint
from layerline.errors import LayerlineError
from layerline.protocol.model_location import CONVERSION_VALIDATOR
from layerline.sources.concurrency import map_concurrently
from layerline.sources.disk.cache_folder import cache_folder, require_space
from layerline.sources.disk.cached_file import CachedFile, add_to_cache, open_cached, remove_from_cache
from layerline.sources.disk.local_file import OpenFile
from layerline.sources.options import SourceOptions
from layerline.sources.origins.found_files import FoundFiles
from layerline.sources.split_gguf import File
from layerline.sources.status import OnProgress
from layerline.sources.uri import HubModel, model_name

_DEFAULT_QUANTIZATION = "Q8_0"
_GENERATION_CONFIG = "generation_config.json"
_SMALL_FILES = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|tiktoken\.model|chat_template\.(jinja|json)"
)
_MAX_TABLE_BYTES = 100_000_000  # as in the safetensors library
_BYTES_PER_WEIGHT = {"Q4_0": 0.7, "Q8_0": 1.1}  # with an allowance for the tensors that stay wider
_PACKED_BYTES_PER_WEIGHT = {"fp8": 1, "compressed-tensors": 0.5625}


def has_safetensors(files: Sequence[str]) -> bool:
    return any(map(WEIGHT_FILES.fullmatch, files))


def conversion_sizes(model: HubModel, size: int) -> dict[str, int]:
    """Estimates the size of each quantisation that can be converted to, from that of the model's own."""

    def bytes_per_weight(quantization: str) -> float:
        values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[quantization]]
        return block_bytes / values

    own = bytes_per_weight(_quantization_of(model))
    return {name: round(size * (bytes_per_weight(name) / own)) for name in QUANTIZATIONS}


def _quantization_of(model: HubModel) -> str:
    return (model.quantization or _DEFAULT_QUANTIZATION).upper()


class _Silent(tqdm):  # type: ignore[type-arg]
    """Keeps the hub's library from drawing a progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(disable=True)


@dataclass(frozen=True)
class HubCheckpoint:
    """One commit of a hub repository of safetensors, and its conversions in the cache."""

    model: HubModel
    commit: str
    files: Sequence[str]
    api: hf.HfApi
    options: SourceOptions
    # Turns the hub library's errors into ours, for a repair that comes after the caller has returned.
    hub_errors: Callable[[], contextlib.AbstractContextManager[None]]

    def converted(self, progress: OnProgress) -> FoundFiles:
        """Returns the conversion from the cache, after making it if necessary."""
        self._check_quantization()
        made = self._open(version := self._chosen_version(), progress)
        if version > 1 and self.options.digest and made.digest != self.options.digest:
            made = self._open(version := 1, progress)  # The user's digest may be that of version 1.
        made.validator = f'{CONVERSION_VALIDATOR}{made.digest}"'
        input_bytes = sum(path.stat().st_size for path in self._inputs_on_disk().values())
        return FoundFiles([made], self._content(version), disk_bytes=made.size + input_bytes)

    def hollow(self, open_files: Callable[[list[str]], Sequence[File]]) -> FoundFiles:
        """Returns a file with the header that the conversion would have, from the safetensors' own tables."""
        self._check_quantization()
        self._check_config()
        on_disk = self._inputs_on_disk()
        for file in filter(_SMALL_FILES.fullmatch, on_disk):
            _drop_if_damaged(on_disk[file], lambda *_: None)
        small = [self._fetch(file, tqdm_class=_Silent) for file in filter(_SMALL_FILES.fullmatch, self.files)]
        folder = Path(small[0]).parent
        check_convertible(folder)
        weights = list(filter(WEIGHT_FILES.fullmatch, self.files))
        tables = map_concurrently(_read_table, open_files(weights))
        checkpoint = outline_checkpoint(zip(weights, tables, strict=True))
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, f"{model_name(self.model)}-{self._quantization}.gguf")
            write_hollow(folder, checkpoint, target, self._quantization)
            return FoundFiles([OpenFile(target)], hollow=True)  # It stays readable while it is open.

    def _check_quantization(self) -> None:
        if self._quantization not in QUANTIZATIONS:
            raise LayerlineError(
                "UnsupportedModel",
                f"{self.model.repository} has no {self._quantization} file, "
                f"and its safetensors convert only to {', '.join(QUANTIZATIONS)}",
            )

    def _check_config(self) -> None:
        if "config.json" not in self.files:
            raise LayerlineError(
                "InvalidModel", f"{self.model.repository} has safetensors but no config.json"
            )

    @property
    def _quantization(self) -> str:
        return _quantization_of(self.model)

    def _content(self, version: int) -> str:
        return f"{self.commit}/{self._quantization}.v{version}"

    def _target(self, version: int) -> Path:
        return cache_folder("models") / self.model.repository / f"{self._content(version)}.gguf"

    def _inputs_on_disk(self) -> dict[str, Path]:
        look_up = partial(hf.try_to_load_from_cache, self.model.repository, revision=self.commit)
        return {file: Path(path) for file in self.files if isinstance(path := look_up(file), str)}

    def _fetch(self, file: str, **extra: Any) -> Any:
        repository, api = self.model.repository, self.api
        return hf.hf_hub_download(
            repository, file, revision=self.commit, endpoint=api.endpoint, token=api.token, **extra
        )

    def _chosen_version(self) -> int:
        """Returns the converter version to use.

        A pin keeps its version. So does a conversion in the cache, unless it is known to lack the sampling
        defaults.
        """
        versions = range(CONVERTER_VERSION, 0, -1)
        for version in versions:
            if (self.options.pinned or "").partition("~")[0] == self._content(version):
                return version
        kept = [version for version in versions if self._target(version).exists()]
        if _GENERATION_CONFIG not in self.files:
            return max(kept, default=1)
        config = self._inputs_on_disk().get(_GENERATION_CONFIG)
        if kept and not (config and os.access(self._target(1).parent, os.W_OK)):
            return max(kept)
        if config:
            _drop_if_damaged(config, lambda *_: None)
        return max([*kept, lowest_version(Path(self._fetch(_GENERATION_CONFIG)).parent)])

    def _open(self, version: int, progress: OnProgress) -> CachedFile:
        """Opens the conversion, and makes it first if it is absent or damaged."""

        def reopen() -> CachedFile:
            with self.hub_errors():
                return self._open(version, lambda *_: None)

        target, needed = self._target(version), {"config.json", *filter(WEIGHT_FILES.fullmatch, self.files)}
        is_cheap = needed <= self._inputs_on_disk().keys() and os.access(target.parent, os.W_OK)
        before = _identity(target)
        # The first try takes no lock, because a read-only cache would not give one.
        if file := open_cached(target, progress, reopen, can_remake_cheaply=is_cheap):
            return file
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if _identity(target) != before and (file := open_cached(target, progress, reopen)):
                return file  # Another process has made it meanwhile.
            for abandoned in target.parent.glob(f"{target.name}.*.partial"):
                abandoned.unlink()
            remove_from_cache(target)
            self._make(version, progress)
            return add_to_cache(target, progress, reopen)

    def _make(self, version: int, progress: OnProgress) -> None:
        """Downloads the checkpoint and converts it, after checking that it can be converted and will fit."""

        class Meter(tqdm):  # type: ignore[type-arg]
            """Passes the hub library's progress on, and draws nothing."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(
                    total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO()
                )

            def display(self, msg: str | None = None, pos: int | None = None) -> None:
                progress("Downloading", int(self.n), int(self.total or 0))

        def download(pattern: re.Pattern[str], **extra: Any) -> list[Any]:
            return [self._fetch(f, tqdm_class=Meter, **extra) for f in filter(pattern.fullmatch, self.files)]

        self._check_config()
        for file, path in self._inputs_on_disk().items():
            if _SMALL_FILES.fullmatch(file) or WEIGHT_FILES.fullmatch(file):
                _drop_if_damaged(path, progress)
        folder = Path(download(_SMALL_FILES)[0]).parent
        check_convertible(folder)
        target, quantization = self._target(version), self._quantization
        weights = download(WEIGHT_FILES, dry_run=True)
        needs = {
            folder: sum(file.file_size for file in weights if file.will_download),
            target.parent: _converted_size(folder, sum(file.file_size for file in weights), quantization),
        }
        require_space(needs, self.options, "downloading and converting the model")
        download(WEIGHT_FILES)
        report = partial(progress, "Converting")
        convert(folder, target, quantization, name=model_name(self.model), version=version, progress=report)


def _read_table(file: File) -> bytes:
    """Returns the JSON that a safetensors file has after its length."""
    length = int.from_bytes(b"".join(file.read(0, min(8, file.size))), "little")
    if not 0 < length <= min(file.size - 8, _MAX_TABLE_BYTES):
        raise LayerlineError("InvalidModel", f"{file.name} does not start with a table of tensors")
    return b"".join(file.read(8, length))


def _identity(path: Path) -> tuple[int, int] | None:
    """Returns what tells a file from one that has replaced it, or None if there is none."""
    with contextlib.suppress(FileNotFoundError):
        info = path.stat()
        return info.st_ino, info.st_ctime_ns
    return None


def _drop_if_damaged(link: Path, progress: OnProgress) -> None:
    """Deletes a file from the hub's cache if it does not match its name there.

    The hub's library never checks its cache, but names each file by its SHA-256 or by Git's hash.
    """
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
    """Estimates the GGUF's size, since the tensors' shapes are in files that are yet to be downloaded."""
    config = json.loads((folder / "config.json").read_bytes())
    packing = (config.get("text_config") or {}).get("quantization_config") or config.get(
        "quantization_config"
    )
    method = packing["quant_method"] if packing else None
    if method == "mxfp4":  # Most of such a model is carried over as it is.
        return stored_bytes
    plain = 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2
    width = _PACKED_BYTES_PER_WEIGHT[method] if method else plain
    return int(stored_bytes / width * _BYTES_PER_WEIGHT.get(quantization, 2))
