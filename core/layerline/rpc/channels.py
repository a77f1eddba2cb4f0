"""Opens gRPC channels and ports, under mutual TLS if there are certificates, and checks callers' roles."""

import functools
from collections.abc import Sequence
from typing import Any

import grpc

from layerline.errors import LayerlineError
from layerline.rpc import tls
from layerline.rpc.tls import Certificates, Role

Options = Sequence[tuple[str, int]]
_MAX_MESSAGE_BYTES = 1 << 30

OPTIONS = (
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # gRPC's own threads answer pings, so a long step is not taken for a lost peer.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.enable_http_proxy", 0),
    # A new channel must dial afresh, not inherit the back-off of one to a process that has since restarted.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # This makes a channel with outdated certificates hang up once its last call has ended.
    ("grpc.client_idle_timeout_ms", 30_000),
    # Otherwise a caller that never sends a byte holds a descriptor for two minutes.
    ("grpc.server_handshake_timeout_ms", 10_000),
    # Otherwise two shards can listen on one port, each getting half of the calls.
    ("grpc.so_reuseport", 0),
)


def fast_keepalive_options(detection_seconds: float) -> Options:
    """Returns the options for a link whose silence must be noticed within `detection_seconds`."""
    quarter = max(100, round(250 * detection_seconds))
    timeouts = {
        "grpc.keepalive_time_ms": quarter,
        "grpc.keepalive_timeout_ms": 3 * quarter,
        "grpc.http2.ping_timeout_ms": 3 * quarter,
    }
    return list((dict(OPTIONS) | timeouts).items())


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dial_shard(address: str, options: Options = OPTIONS) -> grpc.Channel:
    """Opens a blocking channel to a shard, with the certificates that the process has now."""
    if certificates := tls.source()():
        return grpc.secure_channel(address, _as_client(certificates), _expecting("shard", options))
    return grpc.insecure_channel(address, options)


class ReloadingChannel:
    """An asyncio channel that is dialled again when the certificates change. Calls under way go on."""

    def __init__(self, address: str, role: Role) -> None:
        self._address, self._role = address, role
        self._source = tls.source()
        self._certificates = self._source()
        self._channels = [self._dial()]
        self._closed = False

    @property
    def channel(self) -> grpc.aio.Channel:
        if not self._closed and (certificates := self._source()) != self._certificates:
            self._certificates = certificates
            self._channels.append(self._dial())
        return self._channels[-1]

    async def close(self) -> None:
        self._closed = True
        for channel in self._channels:
            await channel.close()

    def _dial(self) -> grpc.aio.Channel:
        if self._certificates:
            options = _expecting(self._role, OPTIONS)
            return grpc.aio.secure_channel(self._address, _as_client(self._certificates), options)
        return grpc.aio.insecure_channel(self._address, OPTIONS)


def listen(server: grpc.Server | grpc.aio.Server, host: str, port: int, *, plain: bool = False) -> int:
    """Adds a port to `server` and returns its number, or raises `CannotListen`.

    Unless `plain` is set, a process with certificates requires mutual TLS, and reads them at each handshake.
    """
    address, source = join_address(host, port), tls.source()
    try:
        if not plain and (certificates := source()):
            return server.add_secure_port(address, _as_server(certificates, source))
        return server.add_insecure_port(address)
    except RuntimeError:
        raise LayerlineError("CannotListen", f"cannot listen on {address}: is the port in use?") from None


def is_called_by_control_plane(context: Any) -> bool:
    """Returns whether the caller is an operator or a coordinator. Without TLS, every caller counts."""
    return is_called_by(context, "operator", "coordinator")


def is_called_by(context: Any, *roles: Role) -> bool:
    """Returns whether the caller has one of these roles. Without TLS, every caller counts.

    A connection outlasts a rotation, so each call is checked against the authorities that are trusted now.
    """
    proven = context.auth_context()
    if list(proven.get("transport_security_type", ())) == [b"insecure"]:
        return True
    if list(proven.get("x509_common_name", ())) not in ([role.encode()] for role in roles):
        return False
    own = tls.between_machines()  # Certificates for loopback are never rotated.
    chain = b"".join([*proven["x509_pem_cert"], *proven.get("x509_pem_cert_chain", ())])
    return own is None or _still_trusted(chain, own.authorities)


@functools.lru_cache(maxsize=64)
def _still_trusted(chain: bytes, authorities: str) -> bool:
    """Returns whether signatures lead from the first certificate of `chain` to one of the authorities.

    The handshake has checked everything else about the chain.
    """
    from cryptography import x509  # This import is slow, and only a TLS server needs it.
    from cryptography.exceptions import InvalidSignature

    def signed(issuer: x509.Certificate, subject: x509.Certificate) -> bool:
        try:
            subject.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    trusted = x509.load_pem_x509_certificates(authorities.encode())
    link, *others = x509.load_pem_x509_certificates(chain)
    while not any(signed(authority, link) for authority in trusted):
        if not (issuers := [other for other in others if signed(other, link)]):
            return False
        link = others.pop(others.index(issuers[0]))
    return True


def _expecting(role: Role, options: Options) -> list[tuple[str, int | str]]:
    """Makes TLS check the server's role, since a pod has no address yet when its certificate is issued."""
    return [*options, ("grpc.ssl_target_name_override", role)]


def _as_client(own: Certificates) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(own.authorities.encode(), own.key.encode(), own.certificate.encode())


def _as_server(first: Certificates, source: tls.CertificateSource) -> grpc.ServerCredentials:
    """Returns server credentials that start with `first`, and ask `source` before each handshake."""
    in_use = first

    def configured(own: Certificates) -> grpc.ServerCertificateConfiguration:
        pair = own.key.encode(), own.certificate.encode()
        return grpc.ssl_server_certificate_configuration([pair], own.authorities.encode())

    def before_handshake() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        before, in_use = in_use, source() or in_use
        return None if in_use == before else configured(in_use)

    return grpc.dynamic_ssl_server_credentials(
        configured(first),
        before_handshake,  # type: ignore[arg-type]
        require_client_authentication=True,
    )
