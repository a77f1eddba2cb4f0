"""Finds a model, or a file that goes with one, on a Hugging Face hub."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.sources.disk.cache_folder import is_full
from layerline.sources.http_client.credentials import (
    AnonymousUntilRateLimited,
    Authorization,
    TokenAfterRateLimit,
    bearer,
)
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
from layerline.sources.origins.hugging_face_conversion import HubCheckpoint, conversion_sizes, has_safetensors
from layerline.sources.origins.other_quantizations import Quantization, named_like
from layerline.sources.quantization_names import files_in
from layerline.sources.split_gguf import choose_parts, models_among, part_names
from layerline.sources.status import OnProgress
from layerline.sources.uri import HubModel

for _chatty in ("huggingface_hub", httpx.__name__):
    logging.getLogger(_chatty).setLevel(logging.ERROR)  # They log signed URLs.
# Xet has a network stack of its own, with other time limits and errors.
hf.constants.HF_HUB_DISABLE_XET = True
hf.constants.HF_HUB_DISABLE_TELEMETRY = True  # It calls the public hub even when a mirror is named.


class _NoRevision(LayerlineError):
    """The repository exists, but has no such branch, tag or commit."""


@dataclass(frozen=True)
class _Commit:
    """The files of one commit, as the hub lists them."""

    repository: str  # its current name, which spares each range the redirect from a former one
    sha: str
    files: Mapping[str, RepoSibling]

    def size_of(self, name: str) -> int | None:
        return lfs.size if (lfs := self.files[name].lfs) else self.files[name].size

    def digest_of(self, file: str) -> str | None:
        """Returns the digest of the model that this file is or is a part of, if the hub states it."""
        stored = [part in self.files and self.files[part].lfs for part in part_names(file)]
        return joint_digest([f"sha256:{lfs.sha256}" for lfs in stored if lfs]) if all(stored) else None


def find_on_hub(
    model: HubModel, progress: OnProgress, options: SourceOptions, *, convert: bool = True
) -> FoundFiles:
    """Finds a GGUF in a repository, or converts its safetensors, or without `convert` outlines that.

    The result's content is `COMMIT/FILE`, or `COMMIT/QUANTIZATION.vCONVERTER` for a conversion.
    """
    api = _connect(options)
    try:
        commit = _read_commit(model, options.anchor or model.revision, api)
        file, content = _choose_file(model, list(commit.files)), ""
    except _NoRevision:
        if not options.pinned:
            raise
        commit, file = _after_squash(model, options, api)
        content = options.pinned_weights
    open_files = partial(_open_files, model, commit, api)
    if file is None:
        errors = partial(_hub_errors, model)
        checkpoint = HubCheckpoint(model, commit.sha, list(commit.files), api, options, errors)
        with errors():
            return checkpoint.converted(progress) if convert else checkpoint.hollow(open_files)
    names = choose_parts(file, commit.files, model.repository)
    return FoundFiles(open_files(names), content or f"{commit.sha}/{names[0]}", commit.digest_of(file))


def quantizations_on_hub(model: HubModel, name: str, size: int, options: SourceOptions) -> list[Quantization]:
    """Lists the repository's GGUFs that are named like `name`, or the conversions if that is one."""
    commit = _read_commit(model, model.revision, _connect(options))
    sizes = {file: commit.size_of(file) or 0 for file in commit.files}
    found = {f"/{file}": whole for file, whole in named_like(name, sizes).items()}
    if name not in commit.files:
        found |= {f":{kind}": estimate for kind, estimate in conversion_sizes(model, size).items()}
    revision = f"@{model.revision}" if model.revision else ""
    return [Quantization(f"hf://{model.repository}{which}{revision}", found[which]) for which in found]


def _connect(options: SourceOptions) -> hf.HfApi:
    token = hf.get_token() if options.ambient_credentials else None
    if token:
        bearer(token)  # This refuses a malformed one before the hub's library sees it.
    api = hf.HfApi(options.endpoint and options.endpoint.rstrip("/"), token=token or False)
    check_endpoint(api.endpoint)
    return api


def _open_files(model: HubModel, commit: _Commit, api: hf.HfApi, names: Sequence[str]) -> list[RemoteFile]:
    """Opens files of a commit, anonymously where the hub allows that."""
    private = Authorization(bearer(api.token)) if isinstance(api.token, str) else None

    def opened(access: Access) -> list[RemoteFile]:
        def url_of(name: str) -> str:
            return hf.hf_hub_url(commit.repository, name, revision=commit.sha, endpoint=api.endpoint)

        def like_the_first(name: str) -> RemoteFile:
            if size := commit.size_of(name):
                return replace(first, name=name, url=url_of(name), size=size)
            return open_remote(name, url_of(name), access, immutable=True)

        # The listing has the sizes, so one request shows how all the parts are served.
        first = open_remote(names[0], url_of(names[0]), access, immutable=True)
        return [first, *map(like_the_first, names[1:])]

    later = TokenAfterRateLimit(private) if private else ANONYMOUS
    try:
        parts = [
            replace(part, access=later)
            for part in opened(AnonymousUntilRateLimited() if private else ANONYMOUS)
        ]
    except LayerlineError as error:
        if error.reason == SOURCE_UNAVAILABLE:
            raise
        if not private:
            raise _gated(model) if error.reason == "ModelForbidden" else error from None
        parts = opened(private)
    return parts


def _after_squash(model: HubModel, options: SourceOptions, api: hf.HfApi) -> tuple[_Commit, str]:
    """Finds the pinned bytes by their digest, since their commit is gone, as after a squashed history."""
    if wanted := options.digest or options.pinned_digest:
        commit = _read_commit(model, None if model.revision == options.anchor else model.revision, api)
        for file in commit.files:
            if file.endswith(".gguf") and commit.digest_of(file) == wanted:
                return commit, file
    raise LayerlineError(
        "ModelChanged",
        f"{model.repository} no longer has the pinned commit {options.anchor}, as after a squash of its "
        "history, and no file is known to have the same bytes; change the URI to roll out what it has now",
    )


def _read_commit(model: HubModel, revision: str | None, api: hf.HfApi) -> _Commit:
    info = with_retries(lambda: _describe(model, revision, api))
    if not re.fullmatch("[0-9a-f]{40}", str(info.sha)):
        raise LayerlineError(SOURCE_UNAVAILABLE, f"the hub named no commit for {model.repository}")
    return _Commit(info.id, str(info.sha), {sibling.rfilename: sibling for sibling in info.siblings or ()})


def _describe(model: HubModel, revision: str | None, api: hf.HfApi) -> hf.ModelInfo:
    try:
        with _hub_errors(replace(model, revision=revision)):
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
        matches = files_in(model.quantization, ggufs)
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
        raise _NoRevision("ModelNotFound", f"{name} has no revision {model.revision or 'main'}") from None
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
