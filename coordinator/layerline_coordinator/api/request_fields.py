"""The parts of a request's body that both APIs have."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import to_json

from layerline_coordinator.api.json_text import parse_json
from layerline_coordinator.api.parameter_aliases import resolve_aliases, unsupported_error
from layerline_coordinator.interface.output_format import OutputConstraint
from layerline_coordinator.interface.request import MAX_ALTERNATIVES

MAX_CONSTRAINT_BYTES = 256 << 10
MAX_COMPLETIONS = 1024
MAX_STOPS = 32
FAIL_FAST = Field(fail_fast=True)  # Without this, a long list of wrong items would make as many errors.
_SCHEMA_KEYWORDS = ("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")

Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=-1)]
Probability = Annotated[float, Field(ge=0, le=1)]
TypicalP = Annotated[float, Field(gt=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
NumCompletions = Annotated[int, Field(ge=1, le=MAX_COMPLETIONS)]
TokenLimit = Annotated[int, Field(ge=-2, description="A negative one is the rest of the context.")]
CacheSalt = Annotated[str, Field(max_length=1024)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    FAIL_FAST,
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str]),
]


class Body(BaseModel):
    """A request body that ignores unknown fields, but refuses those that change the output elsewhere."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # These are refused, except with the values listed, which mean "off" and which clients often send.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        given = self.model_extra or {}
        for name, harmless in self.unsupported.items():
            if given.get(name) is not None and given[name] not in harmless:
                raise unsupported_error(name)
        return self


class GenerationBody(Body):
    """Holds the parameters of a generation, which may come under other servers' names."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, body: object) -> object:
        return resolve_aliases(body, cls.model_fields) if isinstance(body, dict) else body


class ResponseFormat(BaseModel):
    """OpenAI's `response_format`, TGI's `grammar`, and the mixtures that their clients send."""

    type: Literal["text", "json_object", "json", "json_schema", "regex", "grammar"]
    json_schema: dict[str, Any] | None = Field(None, description="An object with the `schema`.")
    value: Any = Field(None, description="A JSON Schema, a regex, or a grammar in Lark or GBNF.")
    beside: Any = Field(None, alias="schema")  # llama.cpp's clients put the schema here.

    @model_validator(mode="before")
    @classmethod
    def _wrap_a_bare_schema(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type", "object") in ("object", "array"):
            return {"type": "json_schema", "json_schema": given}
        if isinstance(given, dict) and "properties" in given and given["type"] == "json_object":
            return {"type": "json_schema", "json_schema": given | {"type": "object"}}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (constraint := self.constraint()) and len(to_json(constraint.value)) > MAX_CONSTRAINT_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_CONSTRAINT_BYTES >> 10} KiB")
        return self

    def constraint(self) -> OutputConstraint | None:
        """Returns what the output must match, or None for free text. Raises `ValueError`."""
        if self.type == "text":
            if self.json_schema or self.beside:
                raise ValueError("with a schema, the type must be json_schema")
            return None
        if self.type == "regex" or self.type == "grammar":
            if not (isinstance(self.value, str) and self.value):
                raise ValueError(f"a {self.type} needs a value, as a string")
            return OutputConstraint(self.type, self.value)
        return OutputConstraint("json_schema", self._schema())

    def _schema(self) -> dict[str, Any] | bool:
        """Finds the schema, though clients leave OpenAI's wrapper out or add it where it does not belong."""
        schema = self.beside if self.value is None else self.value
        if self.json_schema and (_is_schema(self.json_schema) or self.json_schema.get("schema") is not None):
            schema = self.json_schema
        if schema is None and self.type == "json_schema":
            raise ValueError(f"json_schema{'' if self.json_schema is None else '.schema'} is missing")
        if isinstance(schema, str):
            schema = parse_json(schema)
        if isinstance(schema, dict) and "schema" in schema and "properties" not in schema:
            schema = schema["schema"]
        if not isinstance(schema, dict | bool | None):
            raise ValueError("a JSON Schema is an object")
        if schema is None or (schema == {} and self.type == "json_object"):
            return {"type": "object"}
        return _of_an_object(schema)


def _is_schema(given: dict[str, Any]) -> bool:
    return any(keyword in given for keyword in _SCHEMA_KEYWORDS)


def _of_an_object(schema: dict[str, Any] | bool) -> dict[str, Any] | bool:
    """Adds the type `object` to a schema with properties and no type, which any string would match."""
    return {"type": "object", **schema} if isinstance(schema, dict) and "properties" in schema else schema
