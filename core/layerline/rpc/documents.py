"""Packs records into gRPC documents, and turns gRPC statuses back into errors."""

import re
from typing import TypeVar

import grpc

from layerline.errors import UNREACHABLE, LayerlineError, Problem
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import Directive
from layerline.protocol.plan_versions import downgrade_plans, upgrade_plans
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.record import Record

RecordT = TypeVar("RecordT", bound=Record)

# This rises with each release that changes the protocol, which must go on working with the one before it.
PROTOCOL = 1
# These hold plans, which travel in version 1 because a pod of release 0.1.0 reads no other.
_WITH_PLANS = (Directive, CoordinatorState)

REFUSAL = grpc.StatusCode.FAILED_PRECONDITION
CALL_NOT_ALLOWED = grpc.StatusCode.PERMISSION_DENIED, "the caller's certificate does not allow this call"
EPOCH_KEY = "layerline-epoch"


def pack(record: Record) -> Document:
    text = record.model_dump_json()
    return Document(
        json=downgrade_plans(text) if isinstance(record, _WITH_PLANS) else text, protocol=PROTOCOL
    )


def unpack(kind: type[RecordT], document: Document) -> RecordT:
    """Reads a record, or raises `IncompatiblePeer` if the peer's release is too far from this one."""
    if abs(document.protocol - PROTOCOL) > 1:
        raise LayerlineError(
            "IncompatiblePeer",
            f"one pod speaks protocol {document.protocol} and another {PROTOCOL}; "
            "only neighbouring releases work together, so upgrade one release at a time",
        )
    try:
        if kind in _WITH_PLANS:
            return kind.model_validate(upgrade_plans(document.json))
        return kind.model_validate_json(document.json)
    except ValueError as error:
        raise LayerlineError(
            "IncompatiblePeer", f"a peer sent a {kind.__name__} that this release cannot read"
        ) from error


def as_error(error: grpc.RpcError, peer: str) -> LayerlineError:
    """Returns the peer's own error if it refused the call, and otherwise `PeerFailed` or `Unreachable`."""
    if error.code() == REFUSAL:
        problem = unpack(Problem, Document(json=error.details() or "", protocol=PROTOCOL))
        return LayerlineError(problem.reason, problem.message)
    if error.code() in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNIMPLEMENTED, CALL_NOT_ALLOWED[0]):
        return LayerlineError("PeerFailed", f"{peer} failed: {error.details()}")
    if re.search("ssl|tls|handshak|certificate", error.details() or "", re.IGNORECASE):
        return LayerlineError(UNREACHABLE, f"the TLS handshake with {peer} failed")
    return LayerlineError(UNREACHABLE, f"{peer} does not answer")
