"""Finds a model on a Hugging Face hub, and converts it if it has only safetensors."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from tqdm import tqdm

from layerline.convert import CONVERTER_VERSION, QUANTIZATIONS, check_convertible, convert
from layerline.errors import LayerlineError
from layerline.sources.cache import cache_folder
from layerline.sources.status import OnProgress
from layerline.sources.uri import HubModel, model_name

_DEFAULT_QUANTIZATION = "Q8_0"
_SMALL_FILES = re.compile(r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja")
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_REQUEST_SECONDS = 60.0


@dataclass(frozen=True)
class HubFile:
    """A GGUF that the hub serves by range."""

    revision: str
    url: str
    size: int
    token: str | None = field(repr=False)  # only if the file cannot be read without


@dataclass(frozen=True)
class ConvertedFile:
    revision: str
    path: Path


def find_on_hub(
    model: HubModel, progress: OnProgress, *, pinned: str | None, endpoint: str | None
) -> HubFile | ConvertedFile:
    """A revision is `COMMIT/FILE`, or `COMMIT/QUANTIZATION.vCONVERTER` for a conversion."""
    wanted = pinned.partition("/")[0] if pinned else model.revision
    with _explained(model):
        info = hf.HfApi(endpoint).model_info(model.repository, revision=wanted, timeout=_REQUEST_SECONDS)
        commit, files = str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise LayerlineError("SourceUnavailable", f"the hub named no commit for {model.repository}")
        file = _choose_gguf(model, files)
        if file is None:
            return _converted(model, commit, files, progress, endpoint)
        # Under the hub's own name for it: a token does not follow the redirect from a former one.
        url = hf.hf_hub_url(info.id, file, revision=commit, endpoint=endpoint)
        try:
            token, size = None, _size_of(url, None, endpoint)
        except hf_errors.HfHubHTTPError:
            token = hf.get_token()
            size = _size_of(url, token, endpoint)
        return HubFile(f"{commit}/{file}", url, size, token)


def _size_of(url: str, token: str | None, endpoint: str | None) -> int:
    return hf.get_hf_file_metadata(url, token or False, _REQUEST_SECONDS, endpoint=endpoint).size or 0


def _choose_gguf(model: HubModel, files: Sequence[str]) -> str | None:
    """None means that the repository is to be converted."""
    ggufs = [file for file in files if file.endswith(".gguf")]
    if model.file:
        matches = [file for file in ggufs if file == model.file]
    elif model.quantization:
        ending = re.compile(rf"(^|[-_./]){re.escape(model.quantization)}\.gguf$", re.IGNORECASE)
        matches = [file for file in ggufs if ending.search(file)]
    else:
        matches = ggufs
    if len(matches) == 1:
        return matches[0]
    if not matches and not model.file and any(map(_WEIGHT_FILES.fullmatch, files)):
        return None
    if matches:
        raise LayerlineError(
            "AmbiguousModel",
            f"{model.repository} has several GGUF files; add /FILE.gguf or :QUANTIZATION to choose from "
            + _listing(matches),
        )
    wanted = model.file or model.quantization or "GGUF or safetensors weights"
    raise LayerlineError(
        "ModelNotFound",
        f"{model.repository} has no {wanted}" + (f"; it has {_listing(ggufs)}" if ggufs else ""),
    )


def _listing(files: Sequence[str]) -> str:
    return ", ".join(files[:30]) + (", ..." if len(files) > 30 else "")


def _converted(
    model: HubModel, commit: str, files: Sequence[str], progress: OnProgress, endpoint: str | None
) -> ConvertedFile:
    quantization = (model.quantization or _DEFAULT_QUANTIZATION).upper()
    if quantization not in QUANTIZATIONS:
        raise LayerlineError(
            "UnsupportedModel",
            f"{model.repository} has no {quantization} file, "
            f"and its safetensors convert only to {', '.join(QUANTIZATIONS)}",
        )
    revision = f"{commit}/{quantization}.v{CONVERTER_VERSION}"
    target = cache_folder("models") / model.repository / f"{revision}.gguf"
    if target.exists():
        return ConvertedFile(revision, target)

    class Meter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(
                total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO()
            )

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress("Downloading", int(self.n), int(self.total or 0))

    def download(pattern: re.Pattern[str]) -> list[str]:
        return [
            hf.hf_hub_download(model.repository, file, revision=commit, endpoint=endpoint, tqdm_class=Meter)
            for file in filter(pattern.fullmatch, files)
        ]

    if "config.json" not in files:
        raise LayerlineError("InvalidModel", f"{model.repository} has safetensors but no config.json")
    folder = Path(download(_SMALL_FILES)[0]).parent
    check_convertible(folder)
    download(_WEIGHT_FILES)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        for abandoned in target.parent.glob(f"{target.name}.*.partial"):
            abandoned.unlink()
        if not target.exists():
            report = partial(progress, "Converting")
            convert(folder, target, quantization, name=model_name(model), progress=report)
    return ConvertedFile(revision, target)


@contextmanager
def _explained(model: HubModel) -> Iterator[None]:
    name = model.repository
    try:
        yield
    except hf_errors.GatedRepoError:
        raise LayerlineError(
            "ModelForbidden", f"{name} is gated: give a token that has access to it"
        ) from None
    except hf_errors.RevisionNotFoundError:
        raise LayerlineError("ModelNotFound", f"{name} has no revision {model.revision}") from None
    except (hf_errors.RepositoryNotFoundError, hf_errors.HFValidationError):
        raise LayerlineError(
            "ModelNotFound", f"the hub has no repository {name}, or it is private and needs a token"
        ) from None
    except hf_errors.HfHubHTTPError as error:
        status = error.response.status_code
        reason = {401: "ModelForbidden", 403: "ModelForbidden", 404: "ModelNotFound"}.get(status)
        raise LayerlineError(reason or "SourceUnavailable", f"the hub answered {status} for {name}") from None
    except (httpx.HTTPError, OSError) as error:
        raise LayerlineError("SourceUnavailable", f"cannot fetch {name}: {error}") from None
