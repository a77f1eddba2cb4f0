"""The few calls to the API server that the operator makes, on plain documents."""

import asyncio
import json
import urllib.request
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from layerline.spec.cluster import GROUP, KIND, PLURAL, VERSION

Document = dict[str, Any]

FIELD_MANAGER = "layerline-operator"
_REQUEST_SECONDS = 10.0
_MOST_IN_FLIGHT = 32  # each has a connection, which takes over 256 KiB
_COLLECTIONS = {
    "ConfigMap": ("/api/v1", "configmaps"),
    "Event": ("/api/v1", "events"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": ("/apis/policy/v1", "poddisruptionbudgets"),
    KIND: (f"/apis/{GROUP}/{VERSION}", PLURAL),
}


class ApiDown(Exception):
    """No answer, or one that says to try later."""


class ApiRefusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KubeClient:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api
        self._turns = asyncio.Semaphore(_MOST_IN_FLIGHT)

    @classmethod
    async def connect(cls) -> "KubeClient":
        """As the pod's service account, or else by the user's kubeconfig."""
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings)  # type: ignore[no-untyped-call]
        # With it, aiohttp has a thread search the environment before every request.
        settings.client_session_kwargs = {"trust_env": "https" in urllib.request.getproxies()}
        return cls(client.ApiClient(settings))

    async def close(self) -> None:
        await self._api.close()  # type: ignore[no-untyped-call]

    async def get(self, kind: str, namespace: str, name: str) -> Document | None:
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except ApiRefusal as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def select(
        self, kind: str, namespace: str, labels: Mapping[str, str], not_older_than: str | None = None
    ) -> list[Document]:
        """Given a resourceVersion, the API server may answer from its cache."""
        query = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
        if not_older_than:
            query |= {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        return list((await self._call("GET", _path(kind, namespace), query))["items"])

    async def create(self, body: Document) -> Document:
        # Strict, so that a misspelt field of a pod template is refused and not dropped.
        query = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}
        return await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), query, body)

    async def dry_run(self, body: Document) -> Document:
        """Returns the object as the API server would admit it, and creates nothing."""
        path = _path(body["kind"], body["metadata"]["namespace"])
        return await self._call("POST", path, {"fieldManager": FIELD_MANAGER, "dryRun": "All"}, body)

    async def replace(self, body: Document) -> Document:
        """Refused if the object has changed since `body` was read."""
        return await self._call("PUT", _path_of(body), {"fieldManager": FIELD_MANAGER}, body)

    async def apply(self, body: Document, subresource: str = "") -> Document:
        path = _path_of(body) + (f"/{subresource}" if subresource else "")
        query = {"fieldManager": FIELD_MANAGER, "force": "true"}
        return await self._call("PATCH", path, query, body, "application/apply-patch+yaml")

    async def delete(self, kind: str, namespace: str, name: str, grace_seconds: int | None = None) -> None:
        query = {} if grace_seconds is None else {"gracePeriodSeconds": str(grace_seconds)}
        try:
            await self._call("DELETE", _path(kind, namespace, name), query)
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Document | None = None,
        content_type: str = "application/json",
    ) -> Document:
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            async with self._turns:  # outside the time limit, so that a burst is slow and does not fail
                response = await self._api.call_api(*request, _request_timeout=_REQUEST_SECONDS)
                text = await response.read()  # type: ignore[no-untyped-call]
            reply: Document = json.loads(text)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ApiDown(f"{method} {path}: {error!r}") from None
        if response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            raise ApiDown(f"{method} {path}: {reply.get('message')}")
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiRefusal(response.status, reply.get("message", f"status {response.status}"))
        return reply


def _path(kind: str, namespace: str, name: str = "") -> str:
    prefix, plural = _COLLECTIONS[kind]
    return f"{prefix}/namespaces/{namespace}/{plural}" + (f"/{name}" if name else "")


def _path_of(body: Document) -> str:
    return _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
