"""Builds the OpenAPI document. Routes read their bodies themselves, so FastAPI has to be told of them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
# Only these classes' docstrings are written for clients. Those of the others stay out of the document.
_PUBLISHED_DOCSTRINGS = ("ResponseFormat", "ExportRequest")
_bodies: dict[str, type[BaseModel]] = {}


def json_body(body: type[BaseModel]) -> dict[str, Any]:
    """Registers a body's schema for the document, and returns the route's `openapi_extra`."""
    _bodies[body.__name__] = body
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    _, schemas = models_json_schema(
        [(body, "validation") for body in _bodies.values()], ref_template=_REFERENCE
    )
    for name in schemas["$defs"].keys() - _PUBLISHED_DOCSTRINGS:
        schemas["$defs"][name].pop("description", None)
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return document
