"""Finds a model on a web server."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from layerline.sources.concurrency import map_concurrently
from layerline.sources.http_client.credentials import basic, bearer, missing_credentials, read_line
from layerline.sources.http_client.remote_file import RemoteFile, open_remote
from layerline.sources.http_client.transport import Access
from layerline.sources.origins.found_files import FoundFiles
from layerline.sources.split_gguf import part_names
from layerline.sources.uri import WebFile


class _WebAccess(Access):
    """Sends the login or query from the URI, or the token, login or query from a folder of credentials."""

    def __init__(self, uri: WebFile, credentials: Path | None) -> None:
        self._uri = uri
        self._folder = credentials
        if credentials and not any(read_line(credentials, key) for key in ("token", "username", "query")):
            raise missing_credentials("token, query, or username and password")

    @property
    def public(self) -> bool:
        return not (self._folder or self._uri.login or self._uri.query)

    def signed(self, url: str) -> str:
        query = "&".join(filter(None, [self._uri.query, read_line(self._folder, "query").removeprefix("?")]))
        return f"{url}?{query}" if query else url

    def headers(self, url: str) -> Mapping[str, str]:
        if login := self._uri.login:
            return {"Authorization": basic(login if ":" in login else f"{login}:")}
        if token := read_line(self._folder, "token"):
            return {"Authorization": bearer(token)}
        if user := read_line(self._folder, "username"):
            return {"Authorization": basic(f"{user}:{read_line(self._folder, 'password')}")}
        return {}


def find_on_web(uri: WebFile, credentials: Path | None) -> FoundFiles:
    access = _WebAccess(uri, credentials)

    def open_part(url: str) -> RemoteFile:
        return open_remote(unquote(url.rpartition("/")[2]), url, access)

    return FoundFiles(list(map_concurrently(open_part, part_names(uri.url))))
