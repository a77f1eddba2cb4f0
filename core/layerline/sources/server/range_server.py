"""Serves a resolved model and its draft by range, so that shards need neither volume nor credentials."""

import contextlib
import hashlib
import re
import secrets
import ssl
import threading
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from typing import Any

from layerline.errors import LayerlineError
from layerline.priority import lower_thread_priority
from layerline.protocol.model_location import SOURCE_SCHEME, ModelLocation, Part, SuppliedFiles
from layerline.record import Record
from layerline.rpc import tls
from layerline.rpc.channels import join_address
from layerline.sources.disk.local_file import HashedFile
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.http_client.transport import PROBLEM_HEADER, Unavailable
from layerline.sources.resolve import ResolvedModel
from layerline.sources.server.listener import Listener
from layerline.sources.split_gguf import numbered
from layerline.sources.status import PLAINTEXT_HEADER, STATUS_PATH, SourceStatus
from layerline.sources.uri import is_loopback

_RANGE = re.compile(r"bytes=(\d{1,19})-(\d{1,19})")


class SourceServer(Listener):
    """Serves one model and the source's status, from a thread that starts at once.

    With `certificates` it requires mutual TLS, unless the operator has it admit plain HTTP as well for older
    pods. Every path starts with `secret`, which keeps a user's file from other users where there are no
    certificates.

    The owner sets `model` once that is resolved. `pending` is the status until then, or while it has a
    problem.
    """

    def __init__(
        self, host: str, port: int, secret: str = "", certificates: tls.CertificateSource = lambda: None
    ) -> None:
        super().__init__(host, port, _Handler, certificates)
        self.prefix = f"/{secret}" if secret else ""
        self.admits_plaintext = certificates() is None
        self.model: ResolvedModel | None = None
        self.pending = SourceStatus()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def location_of(self, model: ResolvedModel, host: str) -> ModelLocation:
        """Returns where shards that reach this server at `host` are to read the model.

        That is the origin itself if they can reach it without credentials, and otherwise this server.
        """
        address = join_address(host, self.server_port)
        own = ("http://" if self.admits_plaintext else SOURCE_SCHEME) + address
        public = [file for file in model.files if isinstance(file, RemoteFile) and file.access.public]
        direct = (
            bool(public)
            and [file.url for file in public] == numbered(public[0].url, len(model.files))
            and is_loopback(public[0].url) <= is_loopback(f"http://{address}")
        )
        validators = [file.validator if direct else _own_validator(file) for file in model.files]
        relay_url = own + self.part_paths(model)[0]
        supplied = SuppliedFiles(
            url=own + self.supplied_path(model),
            digest=model.content.rpartition("~")[2],
            sizes=tuple((kind, len(data)) for kind, data in model.supplied.items()),
        )
        location = ModelLocation(
            name=model.name,
            content=model.content,
            url=public[0].url if direct else relay_url,
            relay_url=relay_url if direct and public[0].access.has_own_rate_limit else "",
            size=sum(file.size for file in model.files),
            parts=tuple(
                Part(size=file.size, header_size=header_size, validator=validator)
                for file, header_size, validator in zip(
                    model.files, model.header_sizes, validators, strict=True
                )
            ),
            supplied=supplied if model.supplied else None,
        )
        return location.with_draft(self.location_of(model.draft, host)) if model.draft else location

    def files_by_path(self, model: ResolvedModel) -> dict[str, HashedFile | RemoteFile]:
        own = dict(zip(self.part_paths(model), model.files, strict=True))
        return self.files_by_path(model.draft) | own if model.draft else own

    def part_paths(self, model: ResolvedModel) -> list[str]:
        return numbered(f"{self._folder(model)}/model.gguf", len(model.files))

    def supplied_path(self, model: ResolvedModel) -> str:
        return f"{self._folder(model)}/supplied"

    def _folder(self, model: ResolvedModel) -> str:
        return f"{self.prefix}/models/{hashlib.sha256(model.content.encode()).hexdigest()[:24]}"


def _own_validator(file: HashedFile | RemoteFile) -> str:
    """Returns the ETag to serve a file under. A relayed file has none, as each read checks the origin's."""
    return file.validator if isinstance(file, HashedFile) else ""


class _Handler(BaseHTTPRequestHandler):
    """Serves one request and hangs up, since only a new connection soon shows that this node is lost."""

    server: SourceServer
    timeout = 300

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since a line for each range would bury everything else."""

    def do_GET(self) -> None:
        self.server.request_received()
        model = self.server.model
        if not self._is_admitted():
            # A 403 would end a load whose URL is only a moment out of date, while a 503 is retried.
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
        elif self.path == self.server.prefix + STATUS_PATH:
            self._apply_plaintext_header()
            own = self.server.certificates()
            facts = {
                "plaintext": self.server.admits_plaintext,
                "certificates": own.fingerprint if own else "",
            }
            self._send_record(HTTPStatus.OK, self._status(model).model_copy(update=facts))
        elif model and (file := self.server.files_by_path(model).get(self.path)):
            # The relay does not retry the origin, because the shard retries by itself.
            read = partial(file.read, retry_seconds=()) if isinstance(file, RemoteFile) else file.read
            self._send_range(file.size, read, _own_validator(file))
        elif model and self.path == self.server.supplied_path(model):
            joined = b"".join(model.supplied.values())
            self._send_range(len(joined), lambda start, size: iter([joined[start : start + size]]))
        else:
            # The path may belong to a model that is still being resolved, so the shard should retry.
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)

    def _is_admitted(self) -> bool:
        prefix = self.server.prefix.encode()
        knows_secret = secrets.compare_digest(self.path.encode()[: len(prefix)], prefix)
        return knows_secret and (self.server.admits_plaintext or isinstance(self.connection, ssl.SSLSocket))

    def _apply_plaintext_header(self) -> None:
        """Opens or closes the server to plain HTTP, if the caller is the operator and asks for that."""
        role = tls.peer_role(self.connection) if isinstance(self.connection, ssl.SSLSocket) else ""
        if role == "operator" and PLAINTEXT_HEADER in self.headers:
            self.server.admits_plaintext = self.headers[PLAINTEXT_HEADER] == "yes"

    def _status(self, model: ResolvedModel | None) -> SourceStatus:
        if model is None or self.server.pending.problem:
            return self.server.pending
        try:
            for file in model.all_files:
                if isinstance(file, HashedFile):
                    file.check()
        except LayerlineError as error:
            return SourceStatus(problem=error.problem)
        location = self.server.location_of(model, self.connection.getsockname()[0])
        return SourceStatus(location=location, stated_digest=model.pin[1])

    def _send_range(
        self, total: int, read: Callable[[int, int], Iterator[bytes]], validator: str = ""
    ) -> None:
        """Sends the requested range at a low priority, or a 409 with the problem if it cannot be read."""
        wanted = _RANGE.fullmatch(self.headers.get("Range", ""))
        if not wanted or not int(wanted[1]) <= int(wanted[2]) < total:
            self.send_error(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            return
        start, size = int(wanted[1]), int(wanted[2]) - int(wanted[1]) + 1
        lower_thread_priority()
        chunks = read(start, size)
        try:
            first = next(chunks)
        except LayerlineError as error:
            pause = {"Retry-After": str(int(error.pause))} if isinstance(error, Unavailable) else {}
            self._send_record(HTTPStatus.CONFLICT, error.problem, {PROBLEM_HEADER: "1", **pause})
            return
        self._start_range(start, size, total, validator)
        # The shard resumes a response that stops short, and the next response tells it what went wrong.
        with contextlib.suppress(LayerlineError):
            for chunk in chain([first], chunks):
                self.wfile.write(chunk)

    def _start_range(self, start: int, size: int, total: int, validator: str) -> None:
        self.send_response(HTTPStatus.PARTIAL_CONTENT)
        if validator:
            self.send_header("ETag", validator)
        self.send_header("Content-Range", f"bytes {start}-{start + size - 1}/{total}")
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def _send_record(self, status: HTTPStatus, record: Record, headers: dict[str, str] | None = None) -> None:
        body = record.model_dump_json().encode()
        self.send_response(status)
        own = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
