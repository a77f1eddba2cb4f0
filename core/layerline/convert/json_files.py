"""Reads a model's JSON files, and builds the two errors with which a conversion is refused."""

import codecs
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from layerline.errors import LayerlineError

Schema = TypeVar("Schema", bound=BaseModel)


def invalid(detail: str) -> LayerlineError:
    return LayerlineError("InvalidModel", f"the model is damaged: {detail}")


def unsupported(detail: str) -> LayerlineError:
    return LayerlineError("UnsupportedModel", f"cannot convert the model to GGUF: {detail}")


def read_json(path: Path, schema: type[Schema]) -> Schema:
    """Parses a file as `schema`, or raises `InvalidModel` naming the first fault."""
    if not path.is_file():
        raise LayerlineError("InvalidModel", f"the model has no {path.name}")
    try:
        return schema.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise invalid(": ".join(filter(None, [path.name, place, first["msg"]]))) from None


def read_optional_json(path: Path, schema: type[Schema]) -> Schema:
    """Parses a file as `schema`, or returns the schema's defaults if there is no such file."""
    return read_json(path, schema) if path.exists() else schema()
