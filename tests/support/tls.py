"""Calls a gRPC port or a source with nothing of layerline's own TLS code."""

import ssl
import tempfile
from pathlib import Path

import grpc
import httpx

from layerline.protocol.proto import layerline_pb2
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.rpc.documents import PROTOCOL

NAMES = ("ca.crt", "tls.key", "tls.crt")


def methods(service):
    described = layerline_pb2.DESCRIPTOR.services_by_name[service]
    return [f"/{described.full_name}/{method.name}" for method in described.methods]


def files_in(folder):
    return {name: (folder / name).read_text() for name in NAMES}


def channel_to(address, role, files):
    """`files` may be None for plain text, and may hold only ca.crt."""
    if files is None:
        return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    credentials = grpc.ssl_channel_credentials(*(files[name].encode() for name in NAMES if name in files))
    options = [("grpc.ssl_target_name_override", role), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, credentials, options)


def outcome(address, role, files, method=None, request=None):
    """The name of the status."""
    if request is None:
        request = Document(json="{}", protocol=PROTOCOL).SerializeToString()
    with channel_to(address, role, files) as channel:
        method = method or f"/layerline.v1.{role.title()}/Describe"
        call = channel.stream_stream(method)(iter([request]), timeout=60)
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def client_context(files):
    """`files` may hold only ca.crt."""
    context = ssl.create_default_context(cadata=files["ca.crt"])
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
    if "tls.crt" in files:
        with tempfile.TemporaryDirectory() as name:
            folder = write_files(Path(name), files)
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


def fetched(url, files, headers=None):
    """Returns what a source gives for the URL, or None. With no `files` it asks in plain text."""
    url = ("https://" if files else "http://") + url.partition("://")[2]
    verify, headers = bool(files) and client_context(files), {"Range": "bytes=0-3"} | (headers or {})
    try:
        answer = httpx.get(url, headers=headers, verify=verify, trust_env=False, timeout=60)
    except (httpx.TransportError, ssl.SSLError):
        return None
    return answer.content if answer.is_success else None


def assert_serves_only(url, own, foreign):
    trusting = {"ca.crt": own["ca.crt"]}
    assert [fetched(url, files) for files in (None, trusting, foreign | trusting)] == [None] * 3
    assert fetched(url, own)


def assert_admits_only(address, role, own, foreign):
    trusting = {"ca.crt": own["ca.crt"]}
    assert outcome(address, role, own) == "OK"
    for files in (None, trusting, foreign | trusting):
        assert outcome(address, role, files) == "UNAVAILABLE"
