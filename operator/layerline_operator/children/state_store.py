"""Stores the operator's records of a resource in ConfigMaps."""

import base64
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from layerline.errors import LayerlineError
from layerline.protocol.plan_versions import upgrade_plans
from layerline.record import Record
from layerline_operator.children.client import ChildClient
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.memo import memoize_last
from layerline_operator.state.migrations import from_version_2
from layerline_operator.state.records import StoredCluster, StoredReplica

_KEY = "state.json"
_PACKED_KEY = "state.json.gz"
# A ConfigMap holds 1 MiB, which the standby plans of many shards would exceed, so a larger record is gzipped.
_MAX_PLAIN_BYTES = 256 << 10


class StateStore:
    """Loads and saves one resource's records. A replica's plans can fill a ConfigMap, so each has its own.

    A missing ConfigMap loads as an empty record. One that cannot be read raises `LayerlineError`, and is left
    as it is.
    """

    def __init__(self, cluster: ClusterRef, children: ChildClient) -> None:
        self._cluster = cluster
        self._children = children
        self._name = f"{cluster.name}-plan"
        self._body = memoize_last(self._render)  # A reconcile saves several times, and seldom anything new.

    async def load(self) -> StoredCluster:
        text = await self._read(self._name)
        if text is None:
            return StoredCluster()
        with self._parsing(self._name):
            match json.loads(text):
                case {"version": 2} as document:
                    return from_version_2(document)
                case document:
                    return StoredCluster.model_validate(document)

    async def load_replica(self, index: int) -> StoredReplica:
        name = f"{self._name}-{index}"
        text = await self._read(name)
        with self._parsing(name):
            return StoredReplica() if text is None else StoredReplica.model_validate(upgrade_plans(text))

    async def save(self, stored: StoredCluster) -> None:
        await self._write(self._name, stored)

    async def save_replica(self, index: int, stored: StoredReplica) -> None:
        await self._write(f"{self._name}-{index}", stored)

    async def forget_replica(self, index: int) -> None:
        await self._children.remove("ConfigMap", f"{self._name}-{index}")

    async def _read(self, name: str) -> str | None:
        body = await self._children.read("ConfigMap", name)
        if body and (packed := body.get("binaryData", {}).get(_PACKED_KEY)):
            with self._parsing(name):
                return gzip.decompress(base64.b64decode(packed)).decode()
        return str(body.get("data", {}).get(_KEY, "")) if body else None

    async def _write(self, name: str, record: Record) -> None:
        await self._children.ensure(self._body(name, record))

    def _render(self, name: str, record: Record) -> Document:
        body, text = self._cluster.child("v1", "ConfigMap", name), record.model_dump_json()
        if len(text) <= _MAX_PLAIN_BYTES:
            body["data"] = {_KEY: text}
        else:
            packed = gzip.compress(text.encode(), compresslevel=6, mtime=0)
            body["binaryData"] = {_PACKED_KEY: base64.b64encode(packed).decode()}
        return body

    @contextmanager
    def _parsing(self, name: str) -> Iterator[None]:
        """Turns a failure to decode the ConfigMap `name` into an error that tells the user what to do."""
        try:
            yield
        except (ValueError, KeyError, EOFError, gzip.BadGzipFile, zlib.error):
            raise LayerlineError(
                "StateUnreadable",
                f"this release cannot read the ConfigMap {name}; go back to the release that wrote it, or "
                f"delete the ConfigMaps {self._name}* to have the model resolved and planned afresh",
            ) from None
