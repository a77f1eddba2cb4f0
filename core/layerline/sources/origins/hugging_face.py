"""Finds a model, or a file that goes with one, on a Hugging Face hub."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from urllib3 import BaseHTTPResponse as Response

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.sources.disk.cache_folder import is_full
from layerline.sources.http_client.credentials import Authorization, bearer, forbidden
from layerline.sources.http_client.remote_file import RemoteFile, open_remote, with_retries
from layerline.sources.http_client.transport import (
    ANONYMOUS,
    STALL_SECONDS,
    Access,
    Unavailable,
    cause_of,
    retry_after_seconds,
)
from layerline.sources.options import SourceOptions, check_endpoint
from layerline.sources.origins.found_files import FoundFiles, joint_digest, listing
from layerline.sources.origins.hugging_face_conversion import HubCheckpoint, has_safetensors
from layerline.sources.split_gguf import choose_parts, models_among, whole_name
from layerline.sources.status import OnProgress
from layerline.sources.uri import HubModel

for _chatty in ("huggingface_hub", httpx.__name__):
    logging.getLogger(_chatty).setLevel(logging.ERROR)  # They log signed URLs.
# Xet has a network stack of its own, with other time limits and errors.
hf.constants.HF_HUB_DISABLE_XET = True
hf.constants.HF_HUB_DISABLE_TELEMETRY = True  # It calls the public hub even when a mirror is named.


class _AnonymousUntilRateLimited(Access):
    """Sends no token, and gives up at the first 429, since the token has a rate limit of its own."""

    def renew(self, refusal: Response) -> bool:
        if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise forbidden("the hub takes no more requests without a token")
        return False


def find_on_hub(model: HubModel, progress: OnProgress, options: SourceOptions) -> FoundFiles:
    """Finds a GGUF in a repository, or converts its safetensors. It reads anonymously where it can.

    The result's content is `COMMIT/FILE`, or `COMMIT/QUANTIZATION.vCONVERTER` for a conversion.
    """
    token = hf.get_token() if options.ambient_credentials else None
    api = hf.HfApi(options.endpoint and options.endpoint.rstrip("/"), token=token or False)
    check_endpoint(api.endpoint)
    private = Authorization(bearer(token)) if token else None
    info = with_retries(lambda: _describe(model, options.anchor or model.revision, api))
    with _hub_errors(model):
        commit, files = str(info.sha), {sibling.rfilename: sibling for sibling in info.siblings or ()}
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise LayerlineError(SOURCE_UNAVAILABLE, f"the hub named no commit for {model.repository}")
        file = _choose_file(model, list(files))
        if file is None:
            checkpoint = HubCheckpoint(model, commit, list(files), api, options, lambda: _hub_errors(model))
            return checkpoint.converted(progress)
    names = choose_parts(file, files, model.repository)

    def opened(access: Access) -> list[RemoteFile]:
        # Using the repository's current name spares each range the redirect from a former one.
        urls = (hf.hf_hub_url(info.id, name, revision=commit, endpoint=api.endpoint) for name in names)
        return [open_remote(name, url, access, immutable=True) for name, url in zip(names, urls, strict=True)]

    try:
        parts = [
            replace(part, access=ANONYMOUS)
            for part in opened(_AnonymousUntilRateLimited() if private else ANONYMOUS)
        ]
    except LayerlineError as error:
        if error.reason == SOURCE_UNAVAILABLE:
            raise
        if not private:
            raise _gated(model) if error.reason == "ModelForbidden" else error from None
        parts = opened(private)
    digests = [f"sha256:{lfs.sha256}" for name in names if (lfs := files[name].lfs)]
    return FoundFiles(
        parts, f"{commit}/{names[0]}", joint_digest(digests) if len(digests) == len(names) else None
    )


def _describe(model: HubModel, revision: str | None, api: hf.HfApi) -> hf.ModelInfo:
    try:
        with _hub_errors(model):
            return api.model_info(
                model.repository, revision=revision, timeout=STALL_SECONDS, files_metadata=True
            )
    except (ValueError, LookupError, TypeError, AttributeError):  # The library trusts any response.
        raise LayerlineError(
            SOURCE_UNAVAILABLE, f"the response for {model.repository} is not a hub's; check the endpoint"
        ) from None


def _choose_file(model: HubModel, files: Sequence[str]) -> str | None:
    """Returns the one file that the URI means, or None if the repository is to be converted."""
    ggufs = models_among(files)
    if model.file:
        matches = [file for file in files if file == model.file]
    elif model.quantization:
        ending = re.compile(rf"(^|[-_./]){re.escape(model.quantization)}\.gguf$", re.IGNORECASE)
        matches = [file for file in ggufs if ending.search(whole_name(file))]
    else:
        matches = ggufs
    if len(matches) == 1:
        return matches[0]
    if not matches and not model.file and has_safetensors(files):
        return None
    if matches:
        raise LayerlineError(
            "AmbiguousModel",
            f"{model.repository} has several GGUF files; add /FILE.gguf or :QUANTIZATION to choose from "
            + listing(matches),
        )
    wanted = model.file or model.quantization or "GGUF or safetensors weights"
    others = ggufs if not model.file or model.file.endswith(".gguf") else files
    raise LayerlineError(
        "ModelNotFound",
        f"{model.repository} has no {wanted}" + (f"; it has {listing(others)}" if others else ""),
    )


def _gated(model: HubModel) -> LayerlineError:
    return LayerlineError(
        "ModelForbidden", f"{model.repository} is gated: give a token that has access to it"
    )


@contextmanager
def _hub_errors(model: HubModel) -> Iterator[None]:
    """Turns the hub library's errors into `LayerlineError`s that quote no URL."""
    name = model.repository
    try:
        yield
    except hf_errors.GatedRepoError:
        raise _gated(model) from None
    except hf_errors.RevisionNotFoundError:
        raise LayerlineError("ModelNotFound", f"{name} has no revision {model.revision}") from None
    except (hf_errors.RepositoryNotFoundError, hf_errors.HFValidationError):
        raise LayerlineError(
            "ModelNotFound", f"the hub has no repository {name}, or it is private and needs a token"
        ) from None
    except hf_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            pause = retry_after_seconds(status, error.response.headers)
            raise Unavailable(f"the hub answered {status} for {name}", pause) from None
        reason = {401: "ModelForbidden", 403: "ModelForbidden", 404: "ModelNotFound"}.get(status)
        raise LayerlineError(reason or SOURCE_UNAVAILABLE, f"the hub answered {status} for {name}") from None
    except (httpx.HTTPError, OSError, hf_errors.DryRunError) as error:
        reason = "DiskFull" if isinstance(error, OSError) and is_full(error) else SOURCE_UNAVAILABLE
        raise LayerlineError(reason, f"cannot fetch {name}: {cause_of(error)}") from None
