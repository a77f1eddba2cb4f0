"""`kubectl layerline` where a real cluster would be slow to arrange. The rest is in tests/e2e."""

import io
import json
import sys

import httpx
import pytest
from rich.console import Console

from layerline.errors import LayerlineError
from layerline_cli.main import main
from layerline_cli.plugin import chat
from layerline_cli.plugin.kubectl import Kubectl
from layerline_cli.plugin.live_metrics import Load, load_of, parse
from layerline_cli.plugin.resource import Resource
from layerline_cli.plugin.status_view import view

HOSTILE = "[/x][red]:smile:\x1b]0;title\x07\x9b2J"
DEFUSED = r"[/x][red]:smile:\x1b]0;title\x07\x9b2J"


def body(name="smol", *, trouble=None, generation=1, spec=None, **status):
    ready = {"type": "Ready", "status": str(not trouble), "reason": "Why", "message": trouble}
    status = {"observedGeneration": 1, "phase": "Ready", "readyReplicas": 1, "conditions": [ready]} | status
    return {"metadata": {"name": name, "generation": generation}, "spec": spec or {}, "status": status}


def rollout(phase, **fields):
    return {"number": 2, "phase": phase, "updatedReplicas": int(phase == "Complete"), **fields}


@pytest.fixture
def layerline(monkeypatch, capsys):
    """Runs the command while kubectl gives `replies` in turn. Returns its output and its complaint."""

    def run(words, *replies):
        unread, run.calls = list(replies), []

        def kubectl(self, *arguments):
            run.calls.append((self, arguments))
            if isinstance(reply := unread.pop(0), Exception):
                raise reply
            return json.dumps(reply)

        if replies:
            monkeypatch.setattr(Kubectl, "run", kubectl)
        monkeypatch.setattr(sys, "argv", ["kubectl-layerline", *words.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not unread
        return capsys.readouterr().out, ended.value.code or ""

    monkeypatch.setattr("layerline_cli.plugin.resource.POLL_SECONDS", 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", {"PATH": ""})
    return run


@pytest.mark.parametrize(
    "words",
    [
        "rollout resume ic/smol -n ai --context c --kubeconfig k",
        "--context=c -nai rollout --kubeconfig k resume smol",
    ],
)
def test_kubectls_flags_count_wherever_they_stand(layerline, words):
    assert layerline(words, body()) == ("smol is not paused\n", "")
    ((kubectl, arguments),) = layerline.calls
    assert (kubectl, arguments[2]) == (Kubectl("ai", "c", "k"), "smol")


@pytest.mark.parametrize(
    ("words", "replies", "complaint"),
    [
        ("status", [], "needs kubectl"),
        ("status -- --all", [], "'--all' is not the name"),
        ("status pod/smol", [], "is not the name"),
        ("rebalance --timeout soon", [], "not a duration"),
        ("rollout status --no-watch --timeout 1h2m", [], "takes no --timeout"),
        ("status -n ai", [{"items": []}], "the namespace ai has no InferenceCluster"),
        ("status", [{"items": [body("a"), body("b")]}], "name one of a, b"),
        ("chat smol", [body(trouble=HOSTILE)], f"does not serve (Why: {DEFUSED})"),
        ("rebalance smol", [body(phase="Asleep")], "no running shards"),
        ("rollout undo smol", [body(trouble="bad spec")], "cannot act on smol (Why: bad spec)"),
        ("rollout status smol", [body(trouble="bad spec")], "cannot act on smol (Why: bad spec)"),
        ("rollout promote smol", [body(rollout=rollout("Progressing"))], "no spec.rollout.canary"),
        (
            "rollout promote smol",
            [body(spec={"rollout": {"canary": {}}}, rollout=rollout("RolledBack"))],
            "rollout 2 is RolledBack",
        ),
        (
            "rollout undo smol",
            [body(rollout=rollout("Complete", undoPatch="[]")), LayerlineError("", "no"), body(generation=2)],
            "was edited just now",
        ),
    ],
)
def test_refusals(layerline, words, replies, complaint):
    assert complaint in layerline(words, *replies)[1]


def test_the_wait_ignores_the_last_edits_outcome_and_fails_after_a_rollback(layerline):
    swapping = body(trouble=HOSTILE, rollout=rollout("Progressing", step="Draining", strategy="Swap"))
    output, complaint = layerline(
        "rollout status smol",
        body(generation=2, rollout=rollout("Complete")),
        swapping,
        swapping,
        body(trouble="it answered badly", rollout=rollout("RolledBack")),
    )
    assert output.splitlines() == [
        "the operator has not seen the latest edit",
        f"rollout 2 Progressing, 0 of 1 replicas updated, Draining (Swap); Why: {DEFUSED}",
    ]
    assert "it answered badly" in complaint
    assert layerline("rollout status smol --no-watch", swapping)[1] == ""


def test_a_rebalance_waits_for_the_layers_of_every_replica(layerline):
    def replicas(*states):
        return body(
            replicaStatuses=[
                {
                    "index": i,
                    "phase": phase,
                    "layers": layers,
                    "rebalance": {"request": n, "outcome": "Moved"},
                }
                for i, (n, phase, layers) in enumerate(states)
            ]
        )

    old, moving, moved = (4, "Ready", "4+4"), (5, "Loading", "4+4"), (5, "Ready", "2+6")
    looks = [(old, old), (old, old), (moving, old), (moved, moving), (moved, moved)]
    output, _ = layerline("rebalance smol", *(replicas(*look) for look in looks))
    assert output == "replica 0: moved from 4+4 to 2+6\nreplica 1: moved from 4+4 to 2+6\n"


def test_the_view_shows_text_as_text_and_marks_the_slowest_stage():
    shards = [
        {"name": "big", "replica": 0, "node": HOSTILE, "layers": {"start": 0, "end": 79}},
        {"name": "small", "replica": 0, "layers": {"start": 79, "end": 80}, "plannedMemory": "1.0 GiB"},
        {"name": "spare", "replica": 0},
    ]
    replicas = [{"index": i, "phase": "Ready", "coordinator": f"c{i}"} for i in range(2)]
    document = body(trouble=HOSTILE, model=HOSTILE, notes=[HOSTILE], shards=shards, replicaStatuses=replicas)
    load = Load(3, 2, 0.5, {"big": 1 << 30}, {"big": 4 << 30}, {"big": 0.002, "small": 0.009})

    def shown(width):
        console = Console(file=io.TextIOWrapper(io.BytesIO(), "ascii"), width=width)
        with console.capture() as capture:
            console.print(view(Resource(Kubectl(), document), {"c0": load, "c1": HOSTILE}, console))
        return [" ".join(line.split()) for line in capture.get().splitlines()]

    assert "big ######## 0-78 25% of 4.0 GiB 2.0 ms Starting" in shown(80)
    lines = shown(200)
    assert sum(DEFUSED in line for line in lines) == 5
    assert {
        "Replica 0 Ready 3 running, 2 waiting, KV pool 50% used",
        f"big {DEFUSED} ################ 0-78 25% of 4.0 GiB 2.0 ms Starting",
        "small ...............# 79 1.0 GiB planned 9.0 ms slowest Starting",
        "spare none Starting",
    } <= set(lines)


def test_steps_are_timed_since_the_last_scrape_of_the_same_pipeline():
    last, seen = None, []
    for layers, steps, seconds in [(4, 10, 10), (4, 20, 40), (4, 20, 40), (4, 2, 1), (5, 4, 8)]:
        values = {"layers": layers, "steps_total": steps, "busy_seconds_total": seconds}
        samples = parse(
            "".join(
                f"# TYPE layerline_shard_{name} {'gauge' if name == 'layers' else 'counter'}\n"
                f'layerline_shard_{name}{{shard="a"}} {value}\n'
                for name, value in values.items()
            )
        )
        last = samples, load_of(samples, last)
        seen.append(last[1].step_seconds["a"])
    assert seen == [1, 3, 3, 0.5, 2]


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [('data: {"error": {"message": "drained"}}\n\n', "drained"), ("", "ended before")],
)
def test_a_completion_cannot_steer_a_terminal_and_one_that_is_cut_fails(
    monkeypatch, capsys, ending, complaint
):
    deltas = [{"reasoning_content": HOSTILE}, {"content": f"{HOSTILE}\u2028"}]
    events = [f"data: {json.dumps({'choices': [{'delta': one}]}, ensure_ascii=False)}\n\n" for one in deltas]
    server = httpx.MockTransport(
        lambda _: httpx.Response(200, text="".join([": waiting\n\n", *events, ending]))
    )
    client = httpx.Client(transport=server)
    monkeypatch.setattr(httpx, "stream", lambda method, url, **_: client.stream(method, url))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(LayerlineError, match=complaint):
        chat.print_completion("http://127.0.0.1", [], chat.ChatOptions("", None, {}))
    assert capsys.readouterr() == (f"{DEFUSED}\u2028\n", f"{DEFUSED}\n")


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_completion_that_is_cut_off_says_so(monkeypatch, capsys, reason):
    event = json.dumps({"choices": [{"delta": {"content": "a"}, "finish_reason": reason}]})
    server = httpx.MockTransport(lambda _: httpx.Response(200, text=f"data: {event}\n\ndata: [DONE]\n\n"))
    monkeypatch.setattr(httpx, "stream", lambda *to, **_: httpx.Client(transport=server).stream(*to))
    assert chat.print_completion("http://127.0.0.1", [], chat.ChatOptions("", None, {})) == "a"
    assert ("cut off" in capsys.readouterr().err) == (reason == "length")


@pytest.mark.parametrize(
    "given,card,sent",
    [
        ({}, {"default_sampling": {"temperature": 0.6}}, {}),
        ({}, {"default_sampling": {"top_k": 20}}, {"temperature": 0.7}),
        ({}, {}, {"temperature": 0.7}),  # from a coordinator of the release before
        ({"temperature": 0}, {}, {"temperature": 0}),
    ],
)
def test_a_chat_keeps_the_models_own_temperature(monkeypatch, given, card, sent):
    monkeypatch.setattr(httpx, "get", lambda *_, **__: httpx.Response(200, json={"data": [card]}))
    assert (
        chat.with_default_temperature("http://127.0.0.1", chat.ChatOptions("", None, given)).parameters
        == sent
    )
