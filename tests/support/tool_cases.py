"""Offers tools with awkward schemas, and calls of them with awkward values."""

from layerline_coordinator.interface.output_format import Tool


def _object(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


STRING = {"type": "string"}
EDIT = Tool(
    "edit_file",
    _object(
        ["path", "code"],
        path=STRING,
        code=STRING,
        number=STRING,
        word=STRING,
        empty=STRING,
        line={"type": "integer", "minimum": -9},
        ratio={"type": "number"},
        force={"type": "boolean"},
        note={"type": ["string", "null"]},
        size={"anyOf": [{"type": "integer"}, STRING]},
        mode={"enum": ["1", 2]},
        place={"$ref": "#/$defs/place"},
        places={"type": "array", "items": {"$ref": "#/$defs/place"}},
    )
    | {"$defs": {"place": _object(["zip"], zip=STRING, open={"type": "boolean"}, tags={"items": STRING})}},
    strict=True,
)
SEARCH = Tool(
    "search.v2-beta", _object(["query"], query=STRING, limit={"type": ["integer", "null"]}), strict=True
)
NOW = Tool("edit", None, strict=True)  # Its name begins another's.
TOOLS = [EDIT, SEARCH, NOW]

CODE = '\n  if a < b && c["d"]:\n\tprint("é🦙 {x}, [y]) \\\\ \\n </b>")\n\n'
CALLS = [
    (
        EDIT.name,
        {
            "path": "a b.py",
            "code": CODE,
            "number": "42",
            "word": "true",
            "empty": "",
            "line": -7,
            "ratio": 2.5e-07,
            "force": False,
            "note": "nullable",
            "size": 12,
            "mode": "1",
            "place": {"zip": "01234", "open": True, "tags": []},
            "places": [{"zip": "null", "tags": ["1", 'a "b" }']}, {"zip": " "}],
        },
    ),
    (NOW.name, {}),
    (SEARCH.name, {"query": '{"not": "an object"}', "limit": None}),
    (EDIT.name, {"code": "[1]", "path": "it's", "size": "12 cm", "mode": 2, "note": None}),
]
