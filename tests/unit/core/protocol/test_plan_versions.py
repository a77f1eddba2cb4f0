"""The samples were written by release 0.1.0, for the groups a+b and c+d and the spare e.

The coordinator's state is from a moment when d and e were leaving, so that c+d had nowhere to go.
"""

import json
from pathlib import Path

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import Directive, SideBySidePlans, Upgrade
from layerline.protocol.plan import ShardRef
from layerline.protocol.plan_versions import upgrade_plans
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.rpc.documents import pack, unpack
from layerline_coordinator.server.main import _rejoin
from layerline_operator.children.state_store import StateStore
from support.fake_kube import CLUSTER, FakeKube

SAMPLES = Path(__file__).parent / "samples"
STATE = (SAMPLES / "coordinator_state.json").read_text()
GROUPS = [("a", "b"), ("c", "d")]


def received(kind, text):
    return unpack(kind, Document(json=text, protocol=1))


def without_new_keys(new, old):
    """Returns what is left of `new` for a reader that knows only the keys of `old`."""
    if isinstance(old, dict):
        return {key: without_new_keys(new[key], value) for key, value in old.items()}
    if isinstance(old, list):
        return [without_new_keys(*pair) for pair in zip(new, old, strict=True)]
    return new


def test_an_old_coordinator_s_state_is_read_with_its_ranks_apart():
    state = received(CoordinatorState, STATE)
    assert [stage.names for stage in state.plan.stages] == GROUPS
    assert state.plan.stages[1].ranks[1] == ShardRef(name="d", address="d:7000")
    assert {name: timing.seconds_per_layer for name, timing in state.timings.items()} == {"a": 1, "c": 2}
    assert state.directive.vacate == ("c", "d")


def test_what_is_sent_has_every_key_and_value_that_the_old_release_would_send():
    state, old = received(CoordinatorState, STATE), json.loads(STATE)
    for record, expected in [(state, old), (state.directive, old["directive"])]:
        document = pack(record)
        assert document.protocol == 1
        assert without_new_keys(json.loads(document.json), expected) == expected


def test_the_plans_of_an_upgrade_are_translated_too():
    directive = received(CoordinatorState, STATE).directive
    sharing = SideBySidePlans(old=directive.plan, new=directive.standbys[0])
    upgrade = Upgrade(id="1", directive=directive, sharing=sharing)
    directive = directive.model_copy(update={"upgrade": upgrade, "replaces": tuple(directive.plan.stages)})
    text = pack(directive).json
    assert '"ranks"' not in text
    assert '"version": 2' not in text
    assert received(Directive, text) == directive


def test_a_group_with_too_few_addresses_is_refused():
    with pytest.raises(LayerlineError, match="cannot read"):
        received(CoordinatorState, STATE.replace("c:7000+d:7000", "c:7000"))


async def test_an_old_config_map_opens_and_is_saved_in_version_2():
    kube, text = FakeKube(), (SAMPLES / "stored_replica.json").read_text()
    await kube.apply(CLUSTER.child("v1", "ConfigMap", "smol-plan-0") | {"data": {"state.json": text}})
    store = StateStore(CLUSTER, kube.children)
    stored = await store.load_replica(0)
    assert [stage.names for stage in stored.decision.target.stages] == GROUPS
    assert stored.decision.directive.standbys[0].stages[0].names == ("e", "b")

    await store.save_replica(0, stored)
    saved = kube.objects["ConfigMap", "smol-plan-0"]["data"]["state.json"]
    assert json.loads(saved)["decision"]["target"]["version"] == 2
    assert upgrade_plans(saved) == json.loads(saved)
    assert await store.load_replica(0) == stored


async def test_a_coordinator_rejoins_from_an_old_state_file(tmp_path):
    class Coordinator:
        served = None

        async def apply(self, directive, unless_served):
            self.served = directive

    (file := tmp_path / "state.json").write_text(json.dumps(json.loads(STATE)["directive"]))
    await _rejoin(coordinator := Coordinator(), file)
    assert coordinator.served == received(CoordinatorState, STATE).directive
