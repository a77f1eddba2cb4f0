"""The parts of a request's body that both APIs have."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from layerline_coordinator.dialects import Shape
from layerline_coordinator.job import MAX_ALTERNATIVES

MAX_SHAPE_BYTES = 256 << 10
MAX_ANSWERS = 1024
MAX_STOPS = 32
FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items would make as many errors

Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=-1)]
Share = Annotated[float, Field(ge=0, le=1)]
TypicalP = Annotated[float, Field(gt=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Answers = Annotated[int, Field(ge=1, le=MAX_ANSWERS)]
CacheSalt = Annotated[str, Field(max_length=1024)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    FAIL_FAST,
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str]),
]


class Body(BaseModel):
    """Unknown fields are ignored, but not those that are known to change the answer elsewhere."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # With the values that mean "off", which clients often send.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        given = self.model_extra or {}
        for name, harmless in self.unsupported.items():
            if given.get(name) is not None and given[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return self


class NamedSchema(BaseModel):
    value: dict[str, Any] | bool = Field(True, alias="schema")


class ResponseFormat(BaseModel):
    """OpenAI's `response_format`, TGI's `grammar`, and the mixtures that their clients send."""

    type: Literal["text", "json_object", "json", "json_schema", "regex", "grammar"]
    json_schema: NamedSchema | None = None
    value: Any = Field(None, description="A JSON Schema, a regex, or a grammar in Lark or GBNF.")
    beside: Any = Field(None, alias="schema")  # where llama.cpp's clients put it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (shape := self.shape()) and len(to_json(shape.value)) > MAX_SHAPE_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_SHAPE_BYTES >> 10} KiB")
        return self

    def shape(self) -> Shape | None:
        if self.type == "text":
            return None
        if self.type == "regex" or self.type == "grammar":
            if not (isinstance(self.value, str) and self.value):
                raise ValueError(f"a {self.type} needs a value, as a string")
            return Shape(self.type, self.value)
        return Shape("json_schema", self._schema())

    def _schema(self) -> dict[str, Any] | bool:
        if self.json_schema:
            return _of_an_object(self.json_schema.value)
        schema = self.beside if self.value is None else self.value
        if schema is None and self.type == "json_schema":
            raise ValueError("json_schema is missing")
        if isinstance(schema, str):
            schema = from_json(schema)
        if self.type == "json_schema" and isinstance(schema, dict) and "schema" in schema:
            schema = schema["schema"]
        if not isinstance(schema, dict | bool | None):
            raise ValueError("a JSON Schema is an object")
        return {"type": "object"} if schema is None else _of_an_object(schema)


def _of_an_object(schema: dict[str, Any] | bool) -> dict[str, Any] | bool:
    """Whoever lists properties and no type wants an object, although any string would be valid too."""
    return {"type": "object", **schema} if isinstance(schema, dict) and "properties" in schema else schema
