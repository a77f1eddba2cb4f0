"""`spec.service`: how clients reach the HTTP API."""

from typing import Annotated, Literal

from pydantic import Field

from layerline.protocol.api_settings import HOST_PATTERN, ORIGIN_PATTERN
from layerline.spec.common import Section


class Service(Section):
    """How clients reach the HTTP API, and when the shards go idle."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """How the Service is exposed. Defaults to ClusterIP."""
    annotations: dict[str, str] = Field({}, max_length=64)
    """Annotations for the Service, for instance to configure a load balancer."""
    idle_timeout_seconds: int | None = Field(None, ge=1, le=30 * 86400)
    """After this long without a request, the resource goes idle and its shard pods are deleted. The next
    request waits while they come back. If it is unset, they stay."""
    cors_origins: list[Annotated[str, Field(max_length=256, pattern=ORIGIN_PATTERN)]] = Field(
        [], max_length=64
    )
    """The origins that may call the API from a browser, such as https://app.example.com, or * for all.
    Defaults to none."""
    allowed_hosts: list[Annotated[str, Field(max_length=253, pattern=HOST_PATTERN)]] = Field(
        [], max_length=64
    )
    """The public host names of an API that has no keys, such as llm.example.com or *.example.com. They are
    needed only behind a proxy that rewrites Host, or a sidecar that delivers on the pod's loopback. Defaults
    to none."""
