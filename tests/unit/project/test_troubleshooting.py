"""docs/troubleshooting.md lists exactly the reasons that a condition or an Event can have."""

import ast
import re
from typing import get_args

import pytest

from layerline.control.report import Health
from layerline.sources.status import Activity
from support.manual import ROOT

PARTS = ("core", "operator", "coordinator", "shard_image")
# Which argument is the reason, where it is not given by name.
PLACES = {
    "LayerlineError": 0,
    "Event": 0,
    "__init__": 0,
    "_not_ready": 1,
    "_fail": 1,
    "_UndatedCondition": 2,
}
COMPUTED = {*get_args(Activity), *(f"Shard{health}" for health in get_args(Health))}
NOT_IN_A_STATUS = {
    "clients get": "BodyTimeout BodyTooLarge ContextShrank DrainLimit GrammarFailed InvalidRequest "
    "Forbidden InvalidState MethodNotAllowed ModelReplaced NoSpace NotFinite NotFound Overloaded "
    "PromptTooLong StepFailed Unauthorized Unavailable WrongModel",
    "end a command": "CannotListen InvalidTracing NoCluster",
    "pass on only their message": "CoordinatorLost Stopping Switching Withdrawn",
}
ELSEWHERE = {reason for reasons in NOT_IN_A_STATUS.values() for reason in reasons.split()}


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def reasons_given(node):
    """The expressions that this node uses as a reason."""
    if isinstance(node, ast.Assign) and name_of(node.targets[0]) == "reason":
        yield node.value
    elif isinstance(node, ast.Call):
        yield from (keyword.value for keyword in node.keywords if keyword.arg == "reason")
        if (place := PLACES.get(name_of(node.func))) is not None:
            yield from node.args[place : place + 1]


@pytest.fixture(scope="module")
def in_the_code():
    paths = [path for part in PARTS for path in (ROOT / part).rglob("*.py") if "_pb2" not in path.name]
    modules = [ast.parse(path.read_text()) for path in paths]
    constants = {
        name_of(line.targets[0]): line.value.value
        for module in modules
        for line in module.body
        if isinstance(line, ast.Assign) and isinstance(line.value, ast.Constant)
    }
    given = [value for module in modules for node in ast.walk(module) for value in reasons_given(node)]
    parts = [part for value in given if not isinstance(value, ast.JoinedStr) for part in ast.walk(value)]
    words = {part.value if isinstance(part, ast.Constant) else constants.get(name_of(part)) for part in parts}
    return {word for word in words if isinstance(word, str) and re.fullmatch("[A-Z][A-Za-z]+", word)}


@pytest.fixture(scope="module")
def on_the_page():
    first_cells = re.findall(r"^\|(.*?)\|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(first_cells)))


def test_every_reason_is_on_the_page(in_the_code, on_the_page):
    assert (in_the_code | COMPUTED) - ELSEWHERE - on_the_page == set()


def test_the_page_names_no_other(in_the_code, on_the_page):
    assert on_the_page - ((in_the_code | COMPUTED) - ELSEWHERE) == set()


def test_those_that_are_excused_exist(in_the_code):
    assert ELSEWHERE - in_the_code == set()
