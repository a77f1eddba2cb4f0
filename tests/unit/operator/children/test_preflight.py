"""Which edits the whole operator refuses before it touches a pod, and which requests it chooses.

The model has eight layers of 100 MiB and 4 MiB of KV each, and a CPU shard takes about 215 MiB besides.
"""

import asyncio
import random

import pytest

from layerline.quantity import parse_bytes
from layerline.spec.cluster import KIND
from layerline_operator.children import preflight
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.shard_pod import shard_body
from layerline_operator.state import replica_template
from support.planning import MIB
from support.sized_world import NAME, SizedWorld, group, layers
from support.world import operated, until

pytestmark = pytest.mark.slow

PAIR = [group("a", 700), group("b", 700)]
CARDS = [group("a", 2048, card="small"), group("b", 700)]


def pinned(first, cut):
    ranges = {"start": 0, "end": cut}, {"start": cut, "end": 8}
    return [group("a", first, layers=ranges[0]), group("b", 2000, layers=ranges[1])]


def in_template(name, **resources):
    return group(name, podTemplate={"spec": {"containers": [{"name": "shard", "resources": resources}]}})


def requesting(name, mib, **limits):
    return group(name, resources={"requests": {"memory": f"{mib}Mi"}, "limits": limits})


@pytest.fixture
async def world(monkeypatch):
    async with operated(SizedWorld(), monkeypatch) as world:
        yield world


async def restart_operator(world):
    world.created, world.deleted = [], []
    world.manager.remove(NAME)
    await until(lambda: not world.manager.resources())
    del world.objects[KIND, NAME]["status"]
    world.manager.add(ClusterRef("team", NAME, NAME))
    await world.settled()
    await asyncio.sleep(0.05)


def shards_among(names):
    return [name for name in names if "-source-" not in name and "-coordinator-" not in name]


def planned_mib(status):
    return [
        parse_bytes(shard["plannedMemory"]) / MIB for shard in status["shards"] if "plannedMemory" in shard
    ]


TOO_SMALL = {
    "lower limits": ({}, {"shards": [group("a", 500), group("b", 500)]}),
    "limits that are just too low": ({}, {"shards": [group("a", 620), group("b", 620)]}),
    "lower requests": ({}, {"shards": [requesting("a", 400, memory="700Mi"), requesting("b", 400)]}),
    "a pod template": ({}, {"shards": [in_template("a", limits={"memory": "400Mi"}), PAIR[1]]}),
    "fewer pods": ({"shards": [group("a", 700, count=2)]}, {"shards": [group("a", 700)]}),
    "a worker made a spare": (
        {"shards": [group("a", 700, count=2)]},
        {"shards": [group("a", 701, spares=1)]},
    ),
    "a group removed": ({}, {"shards": PAIR[:1]}),
    "a group renamed": ({}, {"shards": [PAIR[0], group("c", 400)]}),
    "a pod that cannot start": ({}, {"shards": [group("a", 100), group("b", 2000)]}),
    "pinned layers": ({"shards": pinned(700, 4)}, {"shards": pinned(500, 4)}),
    "a larger pool": ({}, {"shards": [group("a", 660), group("b", 660)], "cache": {"tokens": 16384}}),
    "a tensor degree": ({}, {"shards": [group("a", 900), group("b", 560)], "parallelism": {"tensor": 2}}),
    "a new model": ({}, {"shards": [group("a", 800), group("b", 800)], "model": layers(12)}),
    "a new coordinator too": ({}, {"shards": PAIR[:1], "coordinator": {"nodeSelector": {"a": "b"}}}),
    "several replicas": ({"replicas": 3}, {"shards": [group("a", 500), group("b", 500)]}),
    "the same card": ({"shards": CARDS}, {"shards": [group("a", 1024, card="small")], "model": layers(12)}),
    "a card renamed": ({"shards": CARDS}, {"shards": [group("c", 1024, card="small")], "model": layers(12)}),
}


@pytest.mark.parametrize(("before", "edit"), TOO_SMALL.values(), ids=TOO_SMALL)
async def test_an_edit_that_cannot_fit_is_refused_before_a_pod_is_touched(world, before, edit):
    assert (await world.start(**{"shards": PAIR} | before))["phase"] == "Ready"
    pods = world.pods(), world.pods("coordinator")
    await world.edit(**edit)
    assert world.condition("Ready")["reason"] == "ModelDoesNotFit"
    assert (world.pods(), world.pods("coordinator")) == pods
    assert world.condition("Available")["status"] == "True"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"shards": [group("a", 2000, layers={"start": 0, "end": 5})]}, "InvalidLayers"),
        ({"shards": [group("a", 2000)], "parallelism": {"tensor": 2}}, "InvalidSpec"),
        ({"shards": [group("a", 2000)], "limits": {"maxTotalTokens": 9999}}, "InvalidSpec"),
    ],
)
async def test_an_edit_that_no_memory_would_mend_is_refused_before_a_pod_is_touched(world, edit, reason):
    await world.start(shards=PAIR)
    await world.edit(**edit)
    assert (world.condition("Ready")["reason"], world.deleted, world.created) == (reason, [], [])


async def test_a_surge_that_cannot_fit_costs_no_pod_that_serves(world):
    await world.start(shards=PAIR, rollout={"maxSurge": 1})
    pods = world.pods()
    await world.edit(shards=PAIR[:1])
    assert world.condition("Ready")["reason"] == "ModelDoesNotFit"
    assert all(pod in world.pods() for pod in pods)


WORKABLE = {
    "limits that just suffice": ({}, {"shards": [group("a", 640), group("b", 640)]}),
    "memory moved between groups": ({}, {"shards": [group("a", 400), group("b", 1000)]}),
    "one large pod": ({}, {"shards": [group("c", 1200)]}),
    "a smaller model on smaller pods": ({}, {"shards": [group("a", 500)], "model": layers(2)}),
    "a larger model on larger pods": (
        {},
        {"shards": [group("a", 900), group("b", 900)], "model": layers(12)},
    ),
    "a smaller context": (
        {},
        {"shards": [group("a", 620), group("b", 620)], "limits": {"maxTotalTokens": 256}},
    ),
    "fewer pods with no memory": ({"shards": [group("a", count=4)]}, {"shards": [group("a", count=2)]}),
    "a surge with no memory": ({"shards": [group("a")], "rollout": {"maxSurge": 1}}, {"model": layers(20)}),
    "a first card": ({}, {"shards": [group("a", 300, card="large")]}),
    "another card": ({"shards": CARDS}, {"shards": [group("a", 2048, card="large")], "model": layers(30)}),
    "less host memory for a card": ({"shards": CARDS}, {"shards": [group("a", 300, card="small")]}),
}


@pytest.mark.parametrize(("before", "edit"), WORKABLE.values(), ids=WORKABLE)
async def test_an_edit_that_fits_in_the_end_goes_through(world, before, edit):
    await world.start(**{"shards": PAIR} | before)
    assert (await world.edit(**edit))["phase"] == "Ready"


async def test_a_card_is_judged_as_soon_as_its_pod_answers(world):
    await world.start(shards=PAIR)
    pods = world.pods()
    await world.edit(shards=[group("c", 2048, card="tiny")])
    assert (world.condition("Ready")["reason"], world.pods()) == ("ModelDoesNotFit", pods)


@pytest.mark.parametrize("seed", range(6))
async def test_the_forecast_agrees_with_what_the_pods_then_show(world, monkeypatch, seed):
    """The reference is what the control loop makes of a new resource with the same spec."""
    chance = random.Random(seed)
    sizes = [chance.randrange(330, 800, 104) for _ in range(chance.randint(2, 3))]
    spec = {"shards": [group(name, mib) for name, mib in zip("abc", sizes, strict=False)]}
    await world.start(shards=PAIR)
    outcome = (await world.edit(**spec))["phase"]
    assert outcome == "Ready" or not world.deleted
    async with operated(SizedWorld(), monkeypatch) as fresh:
        assert (await fresh.start(**spec))["phase"] == outcome


async def test_a_shard_plans_within_a_request_that_is_below_its_limit_or_has_none(world):
    status = await world.start(shards=[requesting("a", 450), requesting("b", 900, memory="8Gi")])
    first, second = planned_mib(status)
    assert first <= 450 and second <= 900
    assert world.condition("MemoryReserved")["status"] == "True"


@pytest.mark.parametrize(
    "spec",
    [
        {"shards": [group("a")]},
        {"shards": [group("a", count=3, spares=1)]},
        {"shards": [group("a", 330), group("b")]},
        {"shards": [group("a", card="tiny"), group("b")]},
        {"shards": [group("a", count=2)], "parallelism": {"tensor": 2}},
        {"shards": [group("a", count=2)], "cache": {"tokens": 100_000}},
        {"shards": [group("a", layers={"start": 0, "end": 1}), group("b")]},
        {"shards": [group("a", resources={"limits": {"cpu": 2}})]},
    ],
)
async def test_a_group_with_no_memory_gets_a_request_that_suffices_and_is_not_lavish(world, spec):
    status = await world.start(**spec)
    requests = world.requests()
    assert status["phase"] == "Ready" and status["context"] == 4096 and all(requests.values())
    for shard in (shard for shard in status["shards"] if shard["device"] != "card" and "layers" in shard):
        planned = parse_bytes(shard["plannedMemory"]) / MIB
        assert planned <= requests[shard["group"]] <= planned + 550


async def test_a_cpu_beside_a_large_card_is_not_sized_for_the_whole_model(world):
    await world.start(shards=[group("a", card="large"), group("b")], model=layers(40))
    assert world.requests()["a"] == 4096 and world.requests()["b"] < 3000


async def test_a_card_whose_process_outgrows_the_hosts_request_is_named(world):
    await world.start(shards=[group("a", 600, card="large")])
    assert world.condition("MemoryReserved")["reason"] == "HostMemoryAboveRequest"
    await world.edit(shards=[group("a", card="large")])
    assert world.condition("MemoryReserved")["status"] == "True"


async def test_a_chosen_request_follows_the_model(world):
    await world.start(shards=[group("a", count=2)])
    usual = world.requests()["a"]
    assert (await world.edit(model=layers(40)))["phase"] == "Ready"
    assert world.requests()["a"] > 2000
    assert (await world.edit(model=layers(8)))["phase"] == "Ready"
    assert world.requests()["a"] == usual


async def test_a_chosen_request_outlasts_more_pods_and_a_release_that_would_choose_otherwise(
    world, monkeypatch
):
    await world.start(shards=[group("a", count=2)])
    requests = world.requests()
    await world.edit(shards=[group("a", count=3)])
    assert (world.requests(), world.deleted) == (requests, [])
    monkeypatch.setattr(preflight, "choose_requests", lambda *_: {"a": 9 << 30})
    await restart_operator(world)
    assert (world.created, world.deleted) == ([], [])


@pytest.mark.parametrize(
    ("default", "limit", "expected"),
    [(256, 4096, range(1100, 1500)), (2048, 4096, [2048]), (1100, 1100, [1100])],
)
async def test_a_chosen_request_keeps_to_a_limit_range(world, default, limit, expected):
    world.defaults = {"requests": {"memory": f"{default}Mi"}, "limits": {"memory": f"{limit}Mi"}}
    assert (await world.start(shards=[group("a")]))["phase"] == "Ready"
    assert world.requests()["a"] in expected


@pytest.mark.parametrize("full", [False, True], ids=["with room", "under a full quota"])
async def test_a_model_too_large_for_a_limit_ranges_default_is_refused_until_that_is_raised(world, full):
    world.defaults = {"requests": {"memory": "1500Mi"}, "limits": {"memory": "1500Mi"}}
    await world.start(shards=[group("a")])
    world.full = full
    await world.edit(model=layers(20))
    assert (world.condition("Ready")["reason"], shards_among(world.deleted)) == ("ModelDoesNotFit", [])
    world.full, world.defaults["limits"] = False, {"memory": "8Gi"}
    assert (await world.edit(rollout={"retry": 1}))["phase"] == "Ready"


async def test_a_first_model_too_large_for_a_limit_ranges_default_is_refused_until_that_is_raised(world):
    world.defaults = {"requests": {"memory": "1500Mi"}, "limits": {"memory": "1500Mi"}}
    await world.start(shards=[group("a")], model=layers(20))
    assert world.condition("Ready")["reason"] == "ModelDoesNotFit"
    world.defaults["limits"] = {"memory": "8Gi"}
    assert (await world.edit(rollout={"retry": 1}))["phase"] == "Ready"


async def test_a_group_with_no_memory_and_impossible_layers_says_so(world):
    await world.start(shards=[group("a", layers={"start": 0, "end": 99})])
    assert (world.condition("Ready")["reason"], world.pods()) == ("InvalidLayers", [])


async def start_as_the_last_release(world, monkeypatch, **spec):
    """Starts with shard pods that are not told their request, and so plan by their limit or their node."""
    body = shard_body

    def untold(*arguments):
        pod = body(*arguments)
        container = pod["spec"]["containers"][0]
        container["env"] = [variable for variable in container["env"] if "valueFrom" not in variable]
        return pod

    with monkeypatch.context() as patch:
        patch.setattr(replica_template, "shard_body", untold)
        await world.start(**spec)
    await restart_operator(world)
    assert (world.created, world.deleted, world.status["phase"]) == ([], [], "Ready")


async def test_an_earlier_pod_above_its_request_serves_on_until_the_request_is_raised(world, monkeypatch):
    await start_as_the_last_release(world, monkeypatch, shards=[requesting("a", 400)])
    warning = world.condition("MemoryReserved")
    assert warning["reason"] == "PlannedAboveRequest" and "raise the memory request" in warning["message"]
    await world.edit(rollout={"autoUpdate": True})
    assert (world.condition("Ready")["reason"], shards_among(world.deleted)) == ("ModelDoesNotFit", [])
    assert "plan within their memory request" in world.condition("Ready")["message"]
    assert (await world.edit(shards=[requesting("a", 1100)]))["phase"] == "Ready"
    assert world.condition("MemoryReserved")["status"] == "True"


async def test_an_earlier_pod_with_no_request_gets_one_when_updated_and_a_context_that_fits(
    world, monkeypatch
):
    world.context = 1 << 20
    await start_as_the_last_release(world, monkeypatch, shards=[group("a", count=2)])
    assert (world.condition("MemoryReserved")["reason"], world.status["context"]) == (
        "NoMemoryRequest",
        1 << 20,
    )
    status = await world.edit(rollout={"autoUpdate": True})
    assert status["phase"] == "Ready" and 8192 <= status["context"] < 1 << 20
    assert max(planned_mib(status)) <= world.requests()["a"] < 1100
