"""The certificates that a process presents and trusts. It uses plain text only while it has none."""

import functools
import hashlib
import logging
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from layerline.errors import LayerlineError
from layerline.record import Record

log = logging.getLogger(__name__)
Role = Literal["operator", "coordinator", "shard", "source"]
_AUTHORITIES, _CERTIFICATE, _KEY = "ca.crt", "tls.crt", "tls.key"


class Certificates(Record):
    """One role's certificate and key, and the authorities that it trusts, all in PEM."""

    authorities: str
    certificate: str
    key: str = Field(repr=False)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256((self.authorities + self.certificate).encode()).hexdigest()[:12]

    def files(self) -> dict[str, str]:
        """Returns the contents of a TLS Secret or folder, by file name."""
        return {_AUTHORITIES: self.authorities, _CERTIFICATE: self.certificate, _KEY: self.key}


CertificateSource = Callable[[], Certificates | None]


class CertificateFolder:
    """A `CertificateSource` that reads a folder at every use, so that a rotation needs no restart.

    While the folder is unusable, it returns the last good certificates. If the folder is unusable at the
    start, the constructor raises `BadCertificates`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False
        try:
            self._last = self._read(None)
        except (OSError, ValueError) as error:
            raise LayerlineError(
                "BadCertificates",
                f"{path} must hold {_AUTHORITIES}, {_CERTIFICATE} and its {_KEY}, in PEM: {error}",
            ) from None

    def __call__(self) -> Certificates:
        try:
            self._last, self._failing = self._read(self._last), False
        except (OSError, ValueError) as error:
            if not self._failing:
                log.warning("%s is unusable, so its earlier certificates stay: %s", self._path, error)
            self._failing = True
        return self._last

    def _read(self, known: Certificates | None) -> Certificates:
        paths = [self._path / name for name in (_AUTHORITIES, _CERTIFICATE, _KEY)]
        authorities, certificate, key = (path.read_text("utf-8-sig") for path in paths)
        found = Certificates(authorities=authorities, certificate=certificate, key=key)
        if found != known:
            checker = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            checker.load_verify_locations(cadata=authorities)
            checker.load_cert_chain(paths[1], paths[2], password="")
            if [path.read_text("utf-8-sig") for path in paths] != [authorities, certificate, key]:
                raise ValueError("it changed while it was read")
        return found


_of_process: CertificateSource = lambda: None  # noqa: E731
_on_loopback = False
_of_task: ContextVar[CertificateSource] = ContextVar("certificates")


def use(folder: Path | None) -> None:
    """Makes the whole process use the certificates in `folder`, or plain text if that is None."""
    global _of_process, _on_loopback
    _of_process, _on_loopback = CertificateFolder(folder) if folder else lambda: None, False


def use_on_loopback(certificates: Certificates) -> None:
    """Sets fixed certificates for a process whose peers are all on its machine, to keep other users out."""
    global _of_process, _on_loopback
    _of_process, _on_loopback = lambda: certificates, True


def between_machines() -> Certificates | None:
    """Returns the certificates for bulk traffic that a secret already guards, or None for plain text.

    No other user can overhear loopback, so that traffic is spared the cost of TLS there.
    """
    return None if _on_loopback else source()()


def use_in_task(source: CertificateSource) -> None:
    """Sets the certificates of this task and of those that it starts.

    The operator needs this, because it has different certificates for each resource.
    """
    _of_task.set(source)


def source() -> CertificateSource:
    """Returns this task's source of certificates, or else the process's."""
    return _of_task.get(_of_process)


def fingerprint() -> str:
    """Identifies the certificates that are in use now, or returns "" if there are none."""
    certificates = source()()
    return certificates.fingerprint if certificates else ""


@functools.lru_cache(maxsize=1024)  # The operator needs a context for each resource.
def context_for(own: Certificates, *, server: bool) -> ssl.SSLContext:
    """Returns a context for mutual TLS outside gRPC. It admits any role from the authorities in `own`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # A certificate names a role, not an address.
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0  # No client resumes a session.
    context.load_verify_locations(cadata=own.authorities)
    with _as_file(own.certificate) as certificate, _as_file(own.key) as key:
        context.load_cert_chain(certificate, key, password="")
    return context


def peer_role(connection: ssl.SSLSocket) -> str:
    """Returns the common name in the peer's verified certificate."""
    subject: Any = (connection.getpeercert() or {}).get("subject", ())
    return next((value for part in subject for name, value in part if name == "commonName"), "")


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """Yields the path of a pipe that holds `text`.

    Python loads a key only from a path, and a pipe keeps the key off the disk.
    """
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reader}"
