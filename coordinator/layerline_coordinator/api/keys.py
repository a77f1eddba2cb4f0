"""Decides who may call the API. Keys are read from files, so that a Secret can change with no restart."""

import time
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import Scope

from layerline.errors import LayerlineError, Problem
from layerline.key_files import KEY_NAMES, NO_KEY, KeyKind, KeyOverrides, digest_of, digests_in, is_key_file
from layerline.record import save_record

STATE_PREFIX = "/v1/state/"
_OPEN_PATHS = ("/health", "/ping", "/metrics")
_FRESH_SECONDS = 1.0


class KeyFiles:
    """The keys of a file, or of every file in a folder, which are read again at most once a second."""

    def __init__(self, path: Path, kind: KeyKind) -> None:
        self._path, self._what = path, KEY_NAMES[kind]
        self._known: tuple[float, frozenset[str]] | None = None

    def digests(self) -> frozenset[str]:
        """Returns the keys' digests. Raises `NoKey` if there is none, so that a mistake lets nobody in."""
        if self._known is None or time.monotonic() - self._known[0] > _FRESH_SECONDS:
            self._known = time.monotonic(), self._read()
        return self._known[1]

    def _read(self) -> frozenset[str]:
        path, digests = self._path, frozenset[str]()
        try:
            files = (
                [f for f in path.iterdir() if is_key_file(f.name) and f.is_file()]
                if path.is_dir()
                else [path]
            )
            for file in files:
                digests |= digests_in(file.read_bytes(), str(file))
        except OSError as error:
            raise LayerlineError(NO_KEY, f"cannot read {self._what} from {path}: {error.strerror}") from None
        if not digests:
            raise LayerlineError(NO_KEY, f"{path} must hold {self._what}, as a line of UTF-8 text")
        return digests


class Keys:
    """The keys in force: those of the files, unless the operator has overridden them."""

    def __init__(self, api_keys: Path | None = None, state_key: Path | None = None) -> None:
        paths: dict[KeyKind, Path | None] = {"api": api_keys, "state": state_key}
        self._files = {kind: KeyFiles(path, kind) for kind, path in paths.items() if path}
        self._overrides = KeyOverrides()
        self._overrides_file: Path | None = None

    def keep_overrides_in(self, file: Path) -> None:
        """Saves overrides in the file and loads any it has, so that a restart revives no outdated key."""
        self._overrides_file = file
        if file.exists():
            self._overrides = KeyOverrides.model_validate_json(file.read_bytes())

    def override(self, overrides: KeyOverrides) -> None:
        """Puts the operator's digests in place of the files' keys, and saves them."""
        self._overrides = overrides
        if self._overrides_file:
            save_record(self._overrides_file, overrides)

    @property
    def required(self) -> bool:
        """Whether the API asks for a key."""
        return self._overrides.digests.get("api", self._files.get("api")) is not None

    @property
    def problem(self) -> Problem | None:
        """Why the keys cannot be used, or None."""
        try:
            self.read()
        except LayerlineError as error:
            return error.problem
        return None

    def read(self) -> None:
        """Reads every kind of key, and raises `NoKey` if one is configured but unusable."""
        for kind in KEY_NAMES:
            self._digests(kind)

    def check(self, scope: Scope) -> str:
        """Returns the digest of the caller's API key, or "" if the route needs none.

        Raises `Unauthorized` for a wrong key, and `NotFound` for a saved-state route while those are off.
        """
        # The page holds no data, and is where a key is typed. A POST to the same path generates.
        if scope["path"] in _OPEN_PATHS or (scope.get("method"), scope["path"]) == ("GET", "/"):
            return ""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        if not scope["path"].startswith(STATE_PREFIX):
            return self._verified("api", bearer, "as a bearer token")
        if not self._verified("state", bearer, "as a bearer token"):
            raise LayerlineError("NotFound", "the routes for saved states are off until they are given a key")
        # Whoever saves or loads a conversation for one caller names that caller's key too.
        return self._verified("api", headers["x-api-key"], "in X-Api-Key") if "x-api-key" in headers else ""

    def _verified(self, kind: KeyKind, key: str, where: str) -> str:
        """Returns the key's digest, or "" if there are no keys of that kind."""
        if (known := self._digests(kind)) is None:
            return ""
        if (digest := digest_of(key.encode("latin-1").strip())) not in known:
            raise LayerlineError("Unauthorized", f"this route needs {KEY_NAMES[kind]} {where}")
        return digest

    def _digests(self, kind: KeyKind) -> frozenset[str] | None:
        if kind not in self._overrides.digests:
            return self._files[kind].digests() if kind in self._files else None
        if (digests := self._overrides.digests[kind]) == frozenset():
            raise LayerlineError(NO_KEY, f"the Secret must hold {KEY_NAMES[kind]}, as a line of UTF-8 text")
        return digests
