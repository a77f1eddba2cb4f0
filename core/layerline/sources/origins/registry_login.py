"""Logs in to an OCI registry by password or by token, with the logins of Docker's configuration."""

import base64
import logging
import os
import re
import threading
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from pydantic import BaseModel, Field, ValidationError
from urllib3 import BaseHTTPResponse as Response

from layerline.errors import LayerlineError
from layerline.sources.http_client.credentials import (
    Authorization,
    basic,
    bearer,
    forbidden,
    missing_credentials,
    read_secret,
)
from layerline.sources.http_client.transport import ANONYMOUS, Access, Unavailable, get_document
from layerline.sources.origins.credential_helper import ask_helper

log = logging.getLogger(__name__)
DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_SERVER = "https://index.docker.io/v1/"  # what `docker login` stores that login under
_PULL_SECRET_KEY = ".dockerconfigjson"
_MAX_TOKEN_BYTES = 1 << 20


class _Login(BaseModel):
    """One registry's entry in Docker's configuration."""

    auth: str = ""
    username: str = ""
    password: str = ""


class _DockerConfig(BaseModel):
    """The part of Docker's configuration file, or of a pull Secret, that holds logins."""

    auths: dict[str, _Login] = {}
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")
    store: str | None = Field(None, alias="credsStore")  # the helper for all other registries


class _Grant(BaseModel):
    """A token service's response, which may give the token under either name."""

    token: str = ""
    access_token: str = ""


def registry_host(name: str) -> str:
    """Returns the host to call for `name`, which is a host or a URL as in Docker's file."""
    host = name.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB if host in ("docker.io", "index.docker.io") else host


class RegistryAccess(Access):
    """Sends no credentials until the registry asks, and gets a new token whenever one expires."""

    def __init__(self, base_url: str, repository: str, credentials: Path | None) -> None:
        self._base_url = base_url
        self._repository = repository
        self._folder = credentials
        self._authorization = ""
        self._renewing = threading.Lock()
        self._num_renewals = 0

    @property
    def public(self) -> bool:
        return not self._authorization

    def headers(self, url: str) -> Mapping[str, str]:
        return {"Authorization": self._authorization} if self._authorization else {}

    def renew(self, refusal: Response) -> bool:
        if refusal.status != HTTPStatus.UNAUTHORIZED:
            return False
        # A token expires for all connections at once, and a helper may ask the user each time that it is run.
        seen = self._num_renewals
        with self._renewing:
            if seen == self._num_renewals:
                self._log_in(refusal.headers.get("WWW-Authenticate", ""))
                self._num_renewals += 1
        return not self.public

    def _log_in(self, challenge: str) -> None:
        scheme, _, rest = challenge.partition(" ")
        login = self._login()
        if scheme.lower() == "bearer":
            self._authorization = self._token(dict(re.findall(r'(realm|service)="([^"]*)"', rest)), login)
        elif login:
            self._authorization = basic(login)

    def _token(self, challenge: dict[str, str], login: str) -> str:
        """Gets a pull token from the service that the challenge names, and returns it as a header's value."""
        realm = challenge.pop("realm", "")
        if not realm.startswith(("https://", self._base_url.partition(":")[0] + "://")):
            raise Unavailable("the registry names no token service, or one without TLS")
        query = urlencode(challenge | {"scope": f"repository:{self._repository}:pull"})
        access = Authorization(basic(login)) if login else ANONYMOUS
        body = get_document(realm + ("&" if "?" in realm else "?") + query, {}, access, _MAX_TOKEN_BYTES)
        try:
            grant = _Grant.model_validate_json(body)
        except ValidationError:
            raise Unavailable("the registry's token service did not answer with a token") from None
        return bearer(grant.token or grant.access_token)

    def _login(self) -> str:
        """Returns `USER:PASSWORD` for this registry, or "" if the user's own configuration has none."""
        own = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
        path = self._folder / _PULL_SECRET_KEY if self._folder else own
        host = registry_host(self._base_url)
        try:
            config = _DockerConfig.model_validate_json(read_secret(path) or "{}")
            # Whoever may write a Secret must not get to run a program in the pod.
            if not self._folder and (login := _from_helper(config, host)):
                return login
            for name, entry in config.auths.items():
                if registry_host(name) == host and (entry.auth or entry.username):
                    return base64.b64decode(entry.auth).decode() or f"{entry.username}:{entry.password}"
        except ValueError:
            raise forbidden(f"{path} is not a Docker configuration") from None
        if self._folder:
            raise missing_credentials(f"a {_PULL_SECRET_KEY} with a login for {host}")
        return ""


def _from_helper(config: _DockerConfig, host: str) -> str:
    """Returns the login from the helper that Docker would ask, or "" if there is none to be had."""
    helpers = {registry_host(name): helper for name, helper in (config.helpers or {}).items()}
    if not (helper := helpers.get(host, config.store)):
        return ""
    try:
        return ask_helper(helper, _DOCKER_HUB_SERVER if host == DOCKER_HUB else host)
    except LayerlineError as error:
        # A public artifact needs no login, so a broken helper must not stand in its way.
        log.warning("going on without the helper's login for %s: %s", host, error)
        return ""
