"""The operator's calls to the Kubernetes API server. Objects go in and come out as plain dictionaries."""

import asyncio
import json
import urllib.request
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config, dynamic

from layerline.spec.cluster import GROUP, KIND, PLURAL, VERSION

Document = dict[str, Any]

FIELD_MANAGER = "layerline-operator"
_REQUEST_SECONDS = 10.0
_MAX_CALLS_IN_FLIGHT = 32  # Each call has a connection, which takes over 256 KiB.
_TRY_LATER = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def _resource(group: str, version: str, kind: str, plural: str) -> Any:
    status = {"kind": kind, "name": f"{plural}/status", "namespaced": True}
    return dynamic.Resource(  # type: ignore[no-untyped-call]
        prefix="apis" if group else "api",
        group=group,
        api_version=version,
        kind=kind,
        name=plural,
        namespaced=True,
        subresources={"status": status},
    )


# The kinds are declared, not discovered. Discovery would have to succeed before the first call, and it
# keeps a cache in a temporary folder, which the operator's read-only file system lacks.
_RESOURCES = {
    resource.kind: resource
    for resource in (
        _resource("", "v1", "ConfigMap", "configmaps"),
        _resource("", "v1", "Event", "events"),
        _resource("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
        _resource("", "v1", "Pod", "pods"),
        _resource("", "v1", "Secret", "secrets"),
        _resource("", "v1", "Service", "services"),
        _resource("coordination.k8s.io", "v1", "Lease", "leases"),
        _resource("networking.k8s.io", "v1", "NetworkPolicy", "networkpolicies"),
        _resource("policy", "v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        _resource(GROUP, VERSION, KIND, PLURAL),
    )
}


class ApiDown(Exception):
    """The API server did not answer, or said to try later. A write may have taken effect all the same."""


class ApiRefusal(Exception):
    """The API server answered with an error. The message is the server's own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KubeClient:
    """Reads and writes namespaced objects by kind. Every call may raise `ApiDown` or `ApiRefusal`."""

    def __init__(self, api: client.ApiClient) -> None:
        self._api = api
        # Awaiting the dynamic client would start discovery, which its verbs do not need.
        self._verbs: Any = dynamic.DynamicClient(api)  # type: ignore[no-untyped-call]
        self._in_flight = asyncio.Semaphore(_MAX_CALLS_IN_FLIGHT)

    @classmethod
    async def connect(cls) -> "KubeClient":
        """Logs in as the pod's service account or, outside a pod, with the user's kubeconfig."""
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings)  # type: ignore[no-untyped-call]
        # With `trust_env`, aiohttp has a thread search the environment before every request.
        settings.client_session_kwargs = {"trust_env": "https" in urllib.request.getproxies()}
        return cls(client.ApiClient(settings))

    async def close(self) -> None:
        await self._api.close()  # type: ignore[no-untyped-call]

    async def get(self, kind: str, namespace: str, name: str) -> Document | None:
        """Returns the object, or None if it does not exist."""
        try:
            return await self._call("get", _RESOURCES[kind], namespace=namespace, name=name)
        except ApiRefusal as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def select(
        self, kind: str, namespace: str, labels: Mapping[str, str], not_older_than: str | None = None
    ) -> list[Document]:
        """Lists the objects that have all the labels.

        Given a resourceVersion as `not_older_than`, the API server may answer from its cache.
        """
        cached = [("resourceVersion", not_older_than), ("resourceVersionMatch", "NotOlderThan")]
        reply = await self._call(
            "get",
            _RESOURCES[kind],
            namespace=namespace,
            label_selector=",".join(f"{key}={value}" for key, value in labels.items()),
            query_params=cached if not_older_than else [],
        )
        return list(reply["items"])

    async def create(self, body: Document) -> Document:
        # Without strict validation, a misspelt field of a pod template would be dropped in silence.
        strict = [("fieldValidation", "Strict")]
        return await self._write("create", body, query_params=strict)

    async def dry_run(self, body: Document) -> Document:
        """Returns the object as the API server would admit it, and creates nothing."""
        return await self._write("create", body, dry_run="All")

    async def replace(self, body: Document) -> Document:
        """Overwrites the object. The API server refuses if it has changed since `body` was read."""
        return await self._write("replace", body)

    async def apply(self, body: Document, subresource: str = "") -> Document:
        """Creates or updates the object by server-side apply, taking over fields that others manage."""
        return await self._write("server_side_apply", body, subresource, force_conflicts=True)

    async def delete(self, kind: str, namespace: str, name: str, grace_seconds: int | None = None) -> None:
        """Deletes the object if it exists."""
        try:
            await self._call(
                "delete", _RESOURCES[kind], namespace=namespace, name=name, grace_period_seconds=grace_seconds
            )
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    async def _write(self, verb: str, body: Document, subresource: str = "", **options: Any) -> Document:
        resource = _RESOURCES[body["kind"]]
        target = resource.subresources[subresource] if subresource else resource
        namespace = body["metadata"]["namespace"]
        return await self._call(
            verb, target, namespace=namespace, body=body, field_manager=FIELD_MANAGER, **options
        )

    async def _call(self, verb: str, resource: Any, **options: Any) -> Document:
        """Calls one of the dynamic client's verbs, and turns its failures into the two errors."""
        what = f"{verb} {resource.name} in {options['namespace']}"
        try:
            # The wait for a turn is outside the time limit, so that a burst is slow but does not fail.
            async with self._in_flight:
                # `serialize` would copy the whole reply into objects with attributes.
                response = await getattr(self._verbs, verb)(
                    resource, serialize=False, _request_timeout=_REQUEST_SECONDS, **options
                )
                text = await response.read()
            reply: Document = json.loads(text)
        except client.ApiException as error:
            raise _error_from(error, what) from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ApiDown(f"{what}: {error!r}") from None
        return reply


def _error_from(error: client.ApiException, what: str) -> ApiDown | ApiRefusal:
    try:
        message = json.loads(error.body or "").get("message", f"status {error.status}")
    except ValueError:  # The reply is not the API server's, but a proxy's or a load balancer's.
        return ApiDown(f"{what}: status {error.status}")
    return ApiDown(f"{what}: {message}") if error.status in _TRY_LATER else ApiRefusal(error.status, message)
