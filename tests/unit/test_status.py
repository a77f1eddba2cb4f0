import pytest

from layerline.control import Report
from layerline.errors import Problem
from layerline.spec import parse_spec
from layerline_operator.pods import Pod
from layerline_operator.status import Findings, build_status, changes

SPEC = parse_spec({"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}]})
SERVING = Report("Ready", serving=True)
WAITING = Report("Pending", Problem(reason="WaitingForShards", message="waiting"))
UP = [Pod("a1", group="a", ready=True)]


def problem(reason, message="why"):
    return Problem(reason=reason, message=message)


def status_of(report, pods=UP, before=None, now="t1", generation=1, **found):
    resource = {"metadata": {"generation": generation}, "status": before or {}}
    return build_status(Findings(SPEC, pods, report, **found), "http://x", resource, now)


def condition(status, kind):
    return next(one for one in status["conditions"] if one["type"] == kind)


@pytest.mark.parametrize(
    ("report", "found", "expected"),
    [
        (SERVING, {}, ("Ready", "True", "Ready")),
        (SERVING, {"source": problem("ModelChanged")}, ("Ready", "True", "Ready")),
        (
            SERVING,
            {"source": problem("ModelNotFound"), "resolved": False},
            ("Failed", "True", "ModelNotFound"),
        ),
        (SERVING, {"source": problem("Converting"), "resolved": False}, ("Loading", "True", "Converting")),
        (SERVING, {"refusal": problem("ModelDoesNotFit")}, ("Failed", "True", "ModelDoesNotFit")),
        (SERVING, {"updating": True}, ("Pending", "True", "Updating")),
        (SERVING, {"pods": [Pod("a1")]}, ("Loading", "True", "Loading")),
        (WAITING, {}, ("Pending", "False", "WaitingForShards")),
        (
            WAITING,
            {"pods": [Pod("a1", problem=problem("Unschedulable"))]},
            ("Pending", "False", "Unschedulable"),
        ),
        (WAITING, {"refusal": problem("PodRefused")}, ("Failed", "False", "PodRefused")),
    ],
)
def test_phase_availability_and_the_reason_for_not_being_ready(report, found, expected):
    status = status_of(report, **found)
    ready = condition(status, "Ready")
    assert (status["phase"], condition(status, "Available")["status"], ready["reason"]) == expected
    assert (ready["status"] == "True") == (status["phase"] == "Ready")


def test_a_transition_time_moves_only_with_its_condition():
    first = status_of(SERVING)
    assert status_of(SERVING, before=first, now="t2") == first
    edited = status_of(SERVING, before=first, now="t2", generation=2, updating=True)
    times = [condition(edited, kind)["lastTransitionTime"] for kind in ("Available", "Ready")]
    assert times == ["t1", "t2"]
    assert {one["observedGeneration"] for one in edited["conditions"]} == {2}


def test_free_memory_that_wavers_causes_no_write_but_an_edit_brings_new_figures():
    def short_of(amount):
        return Report("Failed", problem("ModelDoesNotFit", f"{amount} are missing on a1"))

    first = status_of(short_of("1023.9 KiB"))
    assert status_of(short_of("1.1 MiB"), before=first, now="t2") == first
    edited = status_of(short_of("1.1 MiB"), before=first, generation=2)
    assert condition(edited, "Ready")["message"] == "1.1 MiB are missing on a1"


def test_each_new_trouble_is_one_event_and_progress_is_none():
    converting = status_of(WAITING, source=problem("Converting"), resolved=False)
    missing = status_of(WAITING, source=problem("ModelNotFound"), resolved=False)
    assert changes({}, converting) == changes(missing, missing) == []
    assert [(event.reason, event.warning) for event in changes(converting, missing)] == [
        ("ModelNotFound", True)
    ]
    assert [(event.reason, event.warning) for event in changes(missing, status_of(SERVING))] == [
        ("Ready", False)
    ]
