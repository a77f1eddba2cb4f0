"""The OpenAPI document. Routes read their bodies themselves, so FastAPI has to be told of them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
_bodies: dict[str, type[BaseModel]] = {}


def json_body(body: type[BaseModel]) -> dict[str, Any]:
    _bodies[body.__name__] = body
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    _, schemas = models_json_schema(
        [(body, "validation") for body in _bodies.values()], ref_template=_REFERENCE
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return document
