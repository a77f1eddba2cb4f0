"""Reads credentials from files. They are read at each use, so that renewing one needs no restart."""

import base64
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from urllib3 import BaseHTTPResponse as Response

from layerline.errors import LayerlineError
from layerline.sources.http_client.transport import Access

_MAX_BYTES = 1 << 20  # as for a Secret


class Authorization(Access):
    """Sends a fixed Authorization header."""

    def __init__(self, value: str) -> None:
        self._value = value

    @property
    def public(self) -> bool:
        return False

    def headers(self, url: str) -> Mapping[str, str]:
        return {"Authorization": self._value}


class RateLimitedError(LayerlineError):
    """The origin has answered 429 to a request without credentials."""


class AnonymousUntilRateLimited(Access):
    """Sends no credentials, and gives up at the first 429, since a token has a rate limit of its own."""

    def renew(self, refusal: Response) -> bool:
        if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise RateLimitedError("ModelForbidden", "the hub takes no more requests without a token")
        return False


class TokenAfterRateLimit(Access):
    """Reads a public file anonymously until the first 429, and from then on with `token`."""

    def __init__(self, token: Access) -> None:
        self._token = token
        self._limited = False

    @property
    def has_own_rate_limit(self) -> bool:
        return True

    def headers(self, url: str) -> Mapping[str, str]:
        return self._token.headers(url) if self._limited else {}

    def renew(self, refusal: Response) -> bool:
        limited = refusal.status == HTTPStatus.TOO_MANY_REQUESTS
        self._limited |= limited
        return limited


def basic(login: str) -> str:
    """Returns the Authorization header's value for `USER:PASSWORD`."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def bearer(token: str) -> str:
    if not (token.isascii() and token.isprintable()):
        raise forbidden("the token is not one line of ASCII text")
    return f"Bearer {token}"


def read_secret(path: Path) -> str:
    """Returns a file's text, or "" if there is no such file. Any other fault raises `ModelForbidden`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise forbidden(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise forbidden(f"{path} is not UTF-8 text") from None
    if len(text) > _MAX_BYTES:
        raise forbidden(f"{path} is longer than the limit of 1 MiB")
    return text.strip()


def read_line(folder: Path | None, key: str) -> str:
    """Returns one entry of a folder of credentials, or "" if it has none."""
    text = read_secret(folder / key) if folder else ""
    if not text.isprintable():
        raise forbidden(f"the credentials' {key} is not one line of text")
    return text


def missing_credentials(keys: str) -> LayerlineError:
    return forbidden(f"the Secret or folder of credentials is missing, or lacks {keys}")


def forbidden(message: str) -> LayerlineError:
    return LayerlineError("ModelForbidden", message)
