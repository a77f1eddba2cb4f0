"""Makes one HTTP GET. Credentials go only to the host that they are for, and stay out of messages."""

import functools
import logging
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urljoin

import urllib3
from pydantic import ValidationError
from urllib3 import BaseHTTPResponse as Response
from urllib3.connection import HTTPConnection
from urllib3.util import parse_url

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError, Problem
from layerline.rpc import tls
from layerline.sources.http_client.socket_buffers import bounding_options

STALL_SECONDS = 60.0
PROBLEM_HEADER = "Layerline-Problem"  # marks a response in which our own source passes a problem on
_CONNECT_SECONDS = 15.0
# A lost source pod is given up on soon, because its replacement will have another address.
_NEARBY_CONNECT_SECONDS = 5.0
_MAX_REDIRECTS = 10
_KEPT_CONNECTIONS = 64  # to each host; more may be open at once
_MAX_PAUSE_SECONDS = 60
_MAX_WINDOW_SECONDS = 300  # the hub counts requests over five minutes
_WINDOW_LEFT = re.compile(r";\s*t=(\d{1,9})")
_PLAIN_ENCODINGS = {"", "identity", "aws-chunked"}  # the last only tells how the object was uploaded
_SHORT_BODY_BYTES = 16 << 10

logging.getLogger("urllib3").setLevel(logging.ERROR)  # It logs URLs with their signatures.


class Unavailable(LayerlineError):
    """A failure that trying again may cure."""

    def __init__(self, message: str, pause: float = 0.0) -> None:
        super().__init__(SOURCE_UNAVAILABLE, message)
        self.pause = pause  # the seconds that the server asked us to wait


class Access:
    """How requests to a server are authenticated. This base class sends no credentials."""

    @property
    def public(self) -> bool:
        """Whether the bare URL will do, so that a shard can be given it."""
        return True

    @property
    def has_own_rate_limit(self) -> bool:
        """Whether these requests may still be answered when anonymous ones get a 429."""
        return False

    def signed(self, url: str) -> str:
        """Returns the URL with any query that authenticates it."""
        return url

    def headers(self, url: str) -> Mapping[str, str]:
        return {}

    def certificates(self) -> tls.Certificates | None:
        """Returns the certificates for mutual TLS. The server must then have one of the same authority."""
        return None

    def renew(self, refusal: Response) -> bool:
        """Handles an error from the server itself, and returns whether a second try would differ.

        It may raise a more telling error instead.
        """
        return False


ANONYMOUS = Access()


def origin_of(url: str) -> tuple[str | None, str | None, int]:
    """Returns the scheme, host and port."""
    parsed = parse_url(url)
    return parsed.scheme, parsed.host, parsed.port or (443 if parsed.scheme == "https" else 80)


def redacted(url: str) -> str:
    """Returns only the file and its host, since any other piece of a URL may be a secret."""
    host, _, path = url.partition("://")[2].partition("?")[0].partition("/")
    return f"{unquote(path.rpartition('/')[2]) or 'the file'} at {host.rpartition('@')[2]}"


@contextmanager
def get(
    url: str, headers: Mapping[str, str], access: Access = ANONYMOUS, targets: dict[str, str] | None = None
) -> Iterator[Response]:
    """Yields a successful response, or a 416, which says that the range is not in the file.

    Every failure is raised as a `LayerlineError`, including one while the body is read.

    Whoever reads a file in many ranges at once passes the same `targets` for each. It remembers where URLs
    redirect to, and such requests get connections whose buffers are bounded.
    """
    try:
        if targets is None:
            response, _ = _follow(url, headers, access)
        else:
            response = _follow_remembered(url, headers, access, targets)
        try:
            if response.status not in (200, 206, 416):
                raise _refusal(url, response, access)
            encodings = response.headers.get("Content-Encoding", "").lower().split(",")
            if not _PLAIN_ENCODINGS.issuperset(map(str.strip, encodings)):
                raise Unavailable(f"{redacted(url)} is sent compressed, though it was asked for as it is")
            yield response
        finally:
            _release(response)
    except (urllib3.exceptions.HTTPError, HTTPException, OSError) as error:
        raise Unavailable(f"cannot read {redacted(url)}: {cause_of(error)}") from None


def get_document(url: str, headers: Mapping[str, str], access: Access, limit: int) -> bytes:
    """Returns a whole body of at most `limit` bytes."""
    with get(url, headers, access) as response:
        body = response.read(limit + 1)
    if len(body) > limit:
        raise LayerlineError("InvalidModel", f"{redacted(url)} is longer than the limit of {limit:,} bytes")
    return body


def retry_after_seconds(status: int, headers: Mapping[str, str]) -> int:
    """Returns how long a server asks us to wait, within bounds, or 0 if it does not say."""
    if status == HTTPStatus.TOO_MANY_REQUESTS and (left := _WINDOW_LEFT.search(headers.get("RateLimit", ""))):
        return min(int(left[1]), _MAX_WINDOW_SECONDS)
    asked = headers.get("Retry-After", "")
    longest = _MAX_WINDOW_SECONDS if PROBLEM_HEADER in headers else _MAX_PAUSE_SECONDS
    return min(int(asked[:9]), longest) if asked.isdecimal() else 0


def cause_of(error: BaseException) -> str:
    """Describes a failure in the system's own words, since a library's may quote a URL or a header."""
    link: BaseException | None = error
    while link:
        if isinstance(link, TimeoutError):
            return "it made no progress"
        if isinstance(link, OSError) and link.strerror:
            return link.strerror
        link = link.__cause__ or link.__context__
    return f"the transfer broke off ({type(error).__name__})"


def _follow_remembered(
    url: str, headers: Mapping[str, str], access: Access, targets: dict[str, str]
) -> Response:
    """Goes straight to the host that `url` last led to, since a hub counts requests and its CDN does not."""
    follow = functools.partial(_follow, bounded=True)
    if target := targets.get(url):
        response, _ = follow(target, headers, ANONYMOUS)
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            return response
        _release(response)
    # A link expires, and may be signed for just the range that was asked of the hub. So the next has none.
    response, found = follow(url, headers, access, own_headers={} if target else None)
    if response.status == HTTPStatus.PARTIAL_CONTENT and origin_of(found) != origin_of(url):
        if target or url not in targets:  # Another thread may have found a link for any range meanwhile.
            targets[url] = found
    elif target and response.status == HTTPStatus.OK:  # It redirects no more, and is sending the whole file.
        _release(response)
        targets.pop(url, None)
        response, _ = follow(url, headers, access)
    return response


def _follow(
    url: str,
    headers: Mapping[str, str],
    access: Access,
    *,
    own_headers: Mapping[str, str] | None = None,
    bounded: bool = False,
    may_renew: bool = True,
) -> tuple[Response, str]:
    """Follows redirects, never from HTTPS to HTTP, and returns the response and the URL that gave it.

    Only the origin of `url` gets the credentials, and it gets any `own_headers` in place of `headers`.
    """
    target = access.signed(url)
    for _ in range(_MAX_REDIRECTS):
        is_same_origin = origin_of(target) == origin_of(url)
        credentials = access if is_same_origin else ANONYMOUS
        sent = own_headers if is_same_origin and own_headers is not None else headers
        response = _send(target, {**sent, **credentials.headers(target)}, credentials.certificates(), bounded)
        if not (location := response.get_redirect_location()):
            try:
                again = response.status >= 300 and is_same_origin and may_renew and access.renew(response)
            except LayerlineError:
                _release(response)
                raise
            if not again:
                return response, target
            _release(response)
            return _follow(url, headers, access, own_headers=own_headers, bounded=bounded, may_renew=False)
        _release(response)
        allowed = ("https",) if origin_of(target)[0] == "https" else ("http", "https")
        try:
            target = urljoin(target, location)
        except ValueError:
            target = ""
        if origin_of(target)[0] not in allowed:
            raise Unavailable(f"{redacted(url)} redirects to something other than {' or '.join(allowed)}")
    raise Unavailable(f"{redacted(url)} redirects more than {_MAX_REDIRECTS} times")


def _send(
    url: str, headers: Mapping[str, str], certificates: tls.Certificates | None, bounded: bool
) -> Response:
    scheme, host, _ = origin_of(url)
    # Such a request goes to our own source or to a server near it, which an outside proxy could not reach.
    nearby = scheme == "http" or certificates is not None
    proxied = not (nearby or urllib.request.proxy_bypass(host or ""))
    proxy = urllib.request.getproxies().get("https") if proxied else None
    pool = _mutual_pool(certificates) if certificates else _pool(scheme == "https", proxy, bounded)
    connect_seconds = _NEARBY_CONNECT_SECONDS if nearby else _CONNECT_SECONDS
    return pool.request(
        "GET",
        url,
        headers={"User-Agent": "layerline", **headers},
        timeout=urllib3.Timeout(connect=connect_seconds, read=STALL_SECONDS),
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )


@functools.cache
def _pool(secure: bool, proxy: str | None, bounded: bool) -> urllib3.PoolManager:
    """Returns a pool of connections that is kept, so that each range does not cost a TLS handshake."""
    context = ssl.create_default_context() if secure else None
    if not proxy:
        return urllib3.PoolManager(ssl_context=context, **_pool_settings(bounded))
    address = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    url = address._replace(auth=None).url
    return urllib3.ProxyManager(url, proxy_headers=login, ssl_context=context, **_pool_settings(bounded))


@functools.lru_cache(maxsize=1)
def _mutual_pool(own: tls.Certificates) -> urllib3.PoolManager:
    context = tls.context_for(own, server=False)
    return urllib3.PoolManager(ssl_context=context, assert_hostname=False, **_pool_settings(bounded=True))


def _pool_settings(bounded: bool) -> dict[str, Any]:
    options = [*HTTPConnection.default_socket_options, *(bounding_options() if bounded else ())]
    return {"maxsize": _KEPT_CONNECTIONS, "socket_options": options}


def _release(response: Response) -> None:
    """Returns a connection to its pool, or closes it if much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= _SHORT_BODY_BYTES:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


def _refusal(url: str, response: Response, access: Access) -> LayerlineError:
    """Returns the error for a response that failed, which is `Unavailable` if trying again may help."""
    answered = f"{redacted(url)} answered {response.status}"
    pause = retry_after_seconds(response.status, response.headers)
    if response.status == HTTPStatus.CONFLICT and PROBLEM_HEADER in response.headers:
        try:
            problem = Problem.model_validate_json(response.read(_SHORT_BODY_BYTES))
        except ValidationError:
            return Unavailable(answered)
        if problem.reason == SOURCE_UNAVAILABLE:
            return Unavailable(problem.message, pause)
        return LayerlineError(problem.reason, problem.message)
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = "it needs credentials" if access.public else "check the name and the credentials"
        return LayerlineError("ModelForbidden", f"{answered}: {advice}")
    if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return LayerlineError("ModelNotFound", f"{answered}: there is no such file")
    return Unavailable(answered, pause)
