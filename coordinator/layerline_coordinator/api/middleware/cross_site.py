"""Keeps other sites' pages from using, through a visitor's browser, an API that has no keys."""

import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.api.errors import error_response
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.interface.engine_client import EngineClient

# Nobody can register a name under these, so no other site can point one at this machine.
_PRIVATE_DOMAINS = (".localhost", ".internal", ".svc", ".cluster.local")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::\d*)?")


class CrossSiteMiddleware:
    """Refuses a request that another site's page has caused, before its body is read.

    With API keys it checks nothing, since such a page has no key. Nor does it check a request that another
    replica forwarded, which came through none of this process's sockets and was checked there.
    """

    def __init__(self, app: ASGIApp, engine: EngineClient, keys: Keys) -> None:
        self._app = app
        self._engine = engine
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("server") and not self._keys.required:
            try:
                check_site(scope, self._engine.settings)
            except LayerlineError as error:
                app = error_response(error, scope["path"])
        await app(scope, receive, send)


def check_site(scope: Scope, settings: ApiSettings) -> None:
    """Raises `Forbidden` unless the request is a program's, our own page's or an allowed site's."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    local_address = _ip_address(scope["server"][0])
    on_loopback = local_address is not None and local_address.is_loopback
    # To the browser, a site that points its name at 127.0.0.1 is the same origin. Only Host shows it.
    if on_loopback and host and not _is_own_name(_name_in(host), settings):
        raise LayerlineError(
            "Forbidden",
            f"this server has no API keys, and does not answer to the name {host!r:.100}; "
            "if that is your proxy's, list it with --allowed-host or in service.allowedHosts",
        )
    if not {origin, "*"}.isdisjoint(settings.cors_origins):
        return
    if site := headers.get("sec-fetch-site"):
        follows_a_link = scope["method"] == "GET" and headers.get("sec-fetch-mode") == "navigate"
        is_allowed = site in ("same-origin", "none") or follows_a_link
    elif origin:
        # Browsers leave that header out over plain HTTP, unless the name is loopback's.
        authority = origin.lower().partition("://")[2]
        # Behind a proxy on loopback, a page that has got past Host could set X-Forwarded-Host itself.
        own = {host, *settings.allowed_hosts, "" if on_loopback else headers.get("x-forwarded-host", "")}
        is_allowed = not (own - {"", "*"}).isdisjoint((authority, _name_in(authority)))
    else:
        is_allowed = True
    if not is_allowed:
        raise LayerlineError(
            "Forbidden",
            f"this server has no API keys, and does not answer the pages of {origin or 'other sites':.100}; "
            "to let a site in, list it with --cors-origin or in service.corsOrigins",
        )


def _is_own_name(name: str, settings: ApiSettings) -> bool:
    """Returns whether the host name is one that no other site can have pointed at this machine."""
    return bool(name) and (
        "." not in name
        or _ip_address(name) is not None
        or name.endswith(_PRIVATE_DOMAINS)
        or name == socket.gethostname().lower()
        or any(fnmatchcase(name, pattern) for pattern in settings.allowed_hosts)
    )


def _name_in(authority: str) -> str:
    """Returns the host name without its port, brackets or final dot, or "" if it is malformed."""
    found = _AUTHORITY.fullmatch(authority)
    return (found[1] or found[2]) if found else ""


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
