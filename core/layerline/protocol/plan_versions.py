"""Translates JSON between version 1 of plans, which release 0.1.0 reads and writes, and version 2.

Version 1 calls a tensor-parallel group `a+b`, and joins its ranks' addresses in the same way. Version 2 lists
the ranks. No other module takes such a name apart.

Both functions translate each plan, directive and coordinator state that is nested in the JSON. They know
those by their keys, so they must not be given a map whose keys a user chose. Other keys stay as they are.
"""

import json
from typing import Any

_SEPARATOR = "+"


def upgrade_plans(text: str | bytes) -> Any:
    """Parses JSON, and returns it with its plans in version 2. What is in version 2 already stays as it is.

    Raises `ValueError` if the text is malformed.
    """
    return json.loads(text, object_hook=_upgraded)


def downgrade_plans(text: str) -> str:
    """Returns the JSON with its plans in version 1, as release 0.1.0 can read it."""
    return json.dumps(json.loads(text, object_hook=_downgraded))


def _upgraded(node: dict[str, Any]) -> dict[str, Any]:
    """Translates one JSON object, whose children have been translated already."""
    match node:
        case {"shard": str(name), "address": str(address), **assignment}:
            names = name.split(_SEPARATOR)
            ranks = zip(names, address.split(_SEPARATOR, len(names) - 1), strict=True)
            return {"ranks": [{"name": name, "address": address} for name, address in ranks], **assignment}
        case {"version": 1, "assignments": list()}:  # a plan
            return node | {"version": 2}
        case {"version": 1, "plan": dict(), "vacate": list(stages)}:  # a directive
            shards = [name for stage in stages for name in stage.split(_SEPARATOR)]
            return node | {"version": 2, "vacate": shards}
        case {"plan": dict(), "timings": dict(timings)}:  # a coordinator's state
            return node | {"timings": {_first_rank(stage): timing for stage, timing in timings.items()}}
    return node


def _downgraded(node: dict[str, Any]) -> dict[str, Any]:
    """Does the opposite of `_upgraded`."""
    match node:
        case {"ranks": list(ranks), **assignment}:
            name, address = (_SEPARATOR.join(rank[key] for rank in ranks) for key in ("name", "address"))
            return {"shard": name, "address": address, **assignment}
        case {"version": 2, "assignments": list()}:
            return node | {"version": 1}
        case {"version": 2, "plan": dict(plan), "vacate": list(shards)}:
            stages = [stage for first, stage in _joined_names(plan).items() if first in shards]
            return node | {"version": 1, "vacate": stages}
        case {"plan": dict(plan), "timings": dict(timings)}:
            names = _joined_names(plan)
            return node | {"timings": {names[first]: timing for first, timing in timings.items()}}
    return node


def _joined_names(plan: dict[str, Any]) -> dict[str, str]:
    """Returns the name of each assignment of a version 1 plan, keyed by the name of its rank 0."""
    return {_first_rank(assignment["shard"]): assignment["shard"] for assignment in plan["assignments"]}


def _first_rank(name: str) -> str:
    return name.partition(_SEPARATOR)[0]
