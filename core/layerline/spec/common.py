"""The base class, types and sections that the rest of the spec is built from."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

_QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"


def _as_kubernetes_spells_it(value: object) -> object:
    if isinstance(value, float):
        raise ValueError(f'Kubernetes takes a fraction only in quotes: "{value}"')
    if not isinstance(value, int) and not (isinstance(value, str) and re.fullmatch(_QUANTITY, value)):
        raise ValueError(f"{value!r} is not a Kubernetes quantity, such as 4Gi, 4G or 500m")
    return value


Quantity = Annotated[
    int | str,
    BeforeValidator(_as_kubernetes_spells_it),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _QUANTITY}),
]
Schemaless = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    """Returns the schema extension for CEL rules, each of which is an expression and its message."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def keyed_by(key: str) -> dict[str, Any]:
    """Returns the schema extension that makes Kubernetes merge a list by `key`, and keep that unique."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


class Section(BaseModel):
    """A part of the spec. It is immutable, is spelt in camelCase, and refuses unknown fields."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
    )

    def document(self) -> dict[str, Any]:
        """Returns the fields that are not None, as Kubernetes spells them."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def choices(self) -> dict[str, Any]:
        """Returns only what differs from the defaults, so that a release with more fields gives the same."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Resources(Section):
    """A container's requests and limits."""

    limits: dict[str, Quantity] = Field({}, max_length=16)
    """The most that the container may use."""
    requests: dict[str, Quantity] = Field({}, max_length=16)
    """What the Kubernetes scheduler sets aside for the container. Defaults to the limits."""


class Toleration(Section):
    """A taint that the pods tolerate, as in a Pod."""

    key: str | None = None
    """The taint's key. An empty key with the operator Exists matches every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the value is compared. Equal, the default, needs the same value, and Exists matches any."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. If it is unset, every effect matches."""
    toleration_seconds: int | None = None
    """How long a pod stays after a NoExecute taint appears."""


class Placement(Section):
    """The resources and the nodes of one kind of pod."""

    resources: Resources | None = None
    """The container's CPU, memory and devices, as in a Pod."""
    node_selector: dict[str, str] = Field({}, max_length=32)
    """Labels that a pod's node must have."""
    tolerations: list[Toleration] = Field([], max_length=32)
    """Taints that the pods tolerate."""
    pod_template: Schemaless = {}
    """Pod metadata and spec, which are merged over the operator's own. The container is named after its role:
    shard, coordinator or source."""
