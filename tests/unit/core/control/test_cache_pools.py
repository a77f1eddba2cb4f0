"""How the loop sizes the window and state pools, above all beside pods of release 0.1.0."""

import pytest

from layerline.control.loop import ControlLoop
from layerline.planner.candidate import Limits
from layerline.protocol.directive import EngineOptions
from support.control import Cluster, in_virtual_time
from support.planning import LOCATION, grouped_model, model, with_mtp

WINDOWED = grouped_model("wwwf" * 2, context=32768)


def _before_pools(record):
    """Returns the record as release 0.1.0 would give it back."""
    text = record.model_dump_json()
    for field in ("window_pages", "state_slots", "window_pool", "sequences", "mtp"):
        text = text.replace(f'"{field}"', f'"unknown_{field}"')
    return type(record).model_validate_json(text)


class MixedCluster(Cluster):
    """A cluster whose old pods drop the fields that they do not know. `""` names the coordinator."""

    def __init__(self, *old, profile=WINDOWED, mib=9000):
        super().__init__(profile, a=mib, b=mib, spare=mib)
        self.member("spare", group="spare")
        self.want(spares={"spare": 1})
        self.applied = []
        self.make_old(*old)

    def make_old(self, *names):
        self.old = names
        self.states = {
            n: s.model_copy(update={"cache_groups": n not in names}) for n, s in self.states.items()
        }
        self.coordinator_is(cache_groups="" not in names)
        if "" in names:
            self.coordinator = _before_pools(self.coordinator)

    async def open_model(self, location):
        return self.profile.without_window_pool().without_mtp() if "" in self.old else self.profile

    async def apply(self, directive):
        self.applied.append(directive)
        await super().apply(directive)
        self.make_old(*self.old)

    async def at_rest(self):
        """Settles, checks that nothing more changes, and returns whether the plans have a window pool."""
        assert (await self.settle()).phase == "Ready"
        before = len(self.applied), len(self.saved)
        await self.settle()
        assert (len(self.applied), len(self.saved)) == before
        directive = self.applied[-1]
        (pooled,) = {bool(plan.sizing.window_pages) for plan in (directive.plan, *directive.standbys)}
        return pooled


@pytest.mark.parametrize("last", ["", "a", "spare"])
@in_virtual_time
async def test_a_stored_plan_gains_the_pool_when_the_last_old_pod_has_gone(last):
    cluster = MixedCluster("", "a", "b", "spare")
    assert not await cluster.at_rest()
    before, stored = cluster.coordinator.plan, _before_pools(cluster.saved[-1])
    cluster.loop = ControlLoop(cluster, stored)
    cluster.make_old(last)
    assert not await cluster.at_rest() and cluster.coordinator.plan == before
    cluster.make_old()
    assert await cluster.at_rest() and cluster.coordinator.plan.sizing.context == before.sizing.context


@pytest.mark.parametrize("old", ["", "spare"])
@pytest.mark.parametrize(("mib", "shorter"), [(9000, False), (700, True)])
@in_virtual_time
async def test_an_old_pod_that_comes_back_is_given_no_plan_with_the_pool(old, mib, shorter):
    cluster = MixedCluster(mib=mib)
    assert await cluster.at_rest()
    context, cluster.applied = cluster.coordinator.plan.sizing.context, []
    cluster.make_old(old)
    assert not await cluster.at_rest()
    assert not any(plan.sizing.window_pages for d in cluster.applied for plan in (d.plan, *d.standbys))
    assert (cluster.coordinator.plan.sizing.context < context) == shorter
    cluster.make_old()
    assert await cluster.at_rest() and cluster.coordinator.plan.sizing.context == context


@pytest.mark.parametrize("old", [(), ("spare",)])
@in_virtual_time
async def test_a_spare_that_falls_silent_turns_the_pool_neither_on_nor_off(old):
    cluster = MixedCluster(*old)
    pooled = await cluster.at_rest()
    state = cluster.states.pop("spare")
    await cluster.settle()
    cluster.states["spare"] = state
    await cluster.settle()
    assert {bool(directive.plan.sizing.window_pages) for directive in cluster.applied} == {pooled}


@pytest.mark.parametrize("kinds", ["wwwf", "rrrf"])
@in_virtual_time
async def test_the_pools_follow_the_batch_size_with_no_new_intent(kinds):
    cluster = MixedCluster(profile=grouped_model(kinds * 2, context=8192))
    await cluster.at_rest()
    before = cluster.coordinator.plan.sizing
    cluster.want(limits=Limits(sequences=24))
    await cluster.at_rest()
    after = cluster.coordinator.plan.sizing
    assert after.window_pages + after.state_slots > 2 * (before.window_pages + before.state_slots)
    assert cluster.applied[-1].overlap and after.context == before.context


@in_virtual_time
async def test_an_architecture_that_old_shards_do_not_know_waits_for_their_replacement():
    cluster = MixedCluster("a")
    await cluster.at_rest()
    cluster.profile = WINDOWED.model_copy(update={"architecture": "gemma4"})
    new = LOCATION.model_copy(update={"content": "new"})
    cluster.want(model=new, sources=(LOCATION,), intent="new", complete=False)
    assert not (await cluster.settle()).busy and not cluster.applied[-1].upgrade
    cluster.make_old()
    await cluster.settle()
    assert cluster.applied[-1].upgrade.directive.plan.sizing.window_pages


async def _has_mtp_at_rest(cluster):
    await cluster.at_rest()
    directive = cluster.applied[-1]
    (mtp,) = {plan.sizing.mtp for plan in (directive.plan, *directive.standbys)}
    return mtp


@pytest.mark.parametrize("old", ["", "b", "spare"])
@in_virtual_time
async def test_a_plan_has_the_mtp_head_only_while_no_pod_is_old(old):
    cluster = MixedCluster("", "a", "b", "spare", profile=with_mtp(model()))
    assert not await _has_mtp_at_rest(cluster)
    before = cluster.coordinator.plan
    cluster.loop = ControlLoop(cluster, _before_pools(cluster.saved[-1]))
    cluster.make_old(old)
    assert not await _has_mtp_at_rest(cluster) and cluster.coordinator.plan == before
    cluster.make_old()
    assert await _has_mtp_at_rest(cluster)
    after = cluster.coordinator.plan
    assert (after.model, after.split, after.sizing.context) == (
        before.model,
        before.split,
        before.sizing.context,
    )
    cluster.make_old(old)
    assert not await _has_mtp_at_rest(cluster)


@in_virtual_time
async def test_the_mtp_head_goes_and_comes_with_speculation_and_a_note_says_if_it_has_no_room():
    cluster = MixedCluster(profile=with_mtp(model()))
    for guesses in (15, 0, 1):
        cluster.want(shortcuts=EngineOptions(guesses=guesses))
        assert await _has_mtp_at_rest(cluster) == bool(guesses) and not (await cluster.settle()).notes
    cluster = MixedCluster(profile=with_mtp(model(), weight_mib=9000))
    assert not await _has_mtp_at_rest(cluster) and "no memory" in (await cluster.settle()).notes[0]
