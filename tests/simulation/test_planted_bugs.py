"""Each of the simulation's checks can fail: a bug is planted in the real code, and some seed must find it."""

import pytest

from layerline.control import decide, model_upgrades
from layerline.errors import LayerlineError
from layerline.planner import replanning, side_by_side
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.pipeline import plan_change
from layerline_coordinator.pipeline.plan_change import Pipeline
from layerline_coordinator.pipeline.supervisor import Supervisor
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.scheduler.scheduler import Scheduler
from simulation.scenario import run_seed

_BAD_KV = "a token is wrong|starts past the positions"


def lost_kv_is_not_rebuilt(patch):
    patch(Scheduler, "lose_layers", lambda self, below: None)


def pages_written_during_a_copy_are_missed(patch):
    real = Scheduler.take_written_pages
    patch(
        Scheduler,
        "take_written_pages",
        lambda self, everything=False: real(self, everything=True) * everything,
    )


def a_page_is_given_out_twice(patch):
    real = PagePool.allocate
    patch(PagePool, "allocate", lambda self, count: [page or 1 for page in real(self, count)])


def steps_lost_with_the_ring_are_not_resent(patch):
    patch(Scheduler, "abort_in_flight", lambda self: self._in_flight.clear())


def a_page_is_never_given_back(patch):
    real = PagePool.free
    patch(PagePool, "free", lambda self, pages: real(self, [page for page in pages if page != 5]))


def shards_are_not_told_of_free_pages(patch):
    patch(PagePool, "take_dirty_free_pages", lambda self: [])


def cached_pages_outlive_a_loss(patch):
    patch(PagePool, "clear_prefix_cache", lambda self: None)


def a_page_is_named_without_its_tokens(patch):
    patch(prefix_cache, "_prefix_hash", lambda sequence, index: bytes([index + 1]))


def keys_share_one_cache(patch):
    patch(
        prefix_cache,
        "_prefix_hash",
        lambda sequence, index: prefix_cache._prefix_hash_in("", sequence, index),
    )


def pages_are_renumbered_but_not_copied(patch):
    patch(ScheduledBatch, "move", lambda self, pages: None)


def a_move_ignores_the_overlap(patch):
    patch(replanning, "_has_room", lambda *_: True)


def a_move_is_not_made_live(patch):
    patch(decide, "step_towards", lambda *_: None)


def survivors_drop_their_layers(patch):
    real = Pipeline.change_to

    async def change_to(self, plan, epoch, *, overlap):
        self.epoch = epoch
        for stage in [] if self.engine.serving else plan.stages:
            self._forget(stage, keep=())
            await self._monitor[stage].link.release(
                plan_change.ReleaseRequest(**self._order(plan), keep=(), pages=1)
            )
        await real(self, plan, epoch, overlap=overlap)

    patch(Pipeline, "change_to", change_to)


def a_recovery_halves_the_context(patch):
    def replace_lost(profile, plan, *rest):
        sizing = plan.sizing.model_copy(update={"context": plan.sizing.context // 2})
        return replanning.replace_lost(profile, plan.model_copy(update={"sizing": sizing}), *rest)

    patch(decide, "replace_lost", replace_lost)


def a_standby_leaves_the_lost_layers_out(patch):
    def standbys(now, plan, objective):
        return (plan.model_copy(update={"assignments": plan.assignments[1:]}),), ()

    patch(decide, "_standbys", standbys)


def the_coordinator_never_rests(patch):
    patch(Supervisor, "_finished", property(lambda self: None, lambda self, plan: None), raising=False)
    patch(Supervisor, "_preferences", lambda self: [self.directive.plan])


def the_old_model_s_memory_is_not_counted(patch):
    patch(side_by_side, "_without", lambda shard, *_: shard)


def old_streams_are_not_waited_for(patch):
    patch(Engine, "drained", True)


def a_failed_upgrade_is_forgotten(patch):
    patch(model_upgrades, "_after_setback", lambda attempts, *_: attempts)


PLANTED_IN_UPGRADES = {
    the_old_model_s_memory_is_not_counted: "is over its memory",
    old_streams_are_not_waited_for: "the model was replaced",
    a_failed_upgrade_is_forgotten: "never ends the upgrade",
}
PLANTED = {
    lost_kv_is_not_rebuilt: _BAD_KV,
    pages_written_during_a_copy_are_missed: _BAD_KV,
    a_page_is_given_out_twice: _BAD_KV,
    cached_pages_outlive_a_loss: _BAD_KV,
    a_page_is_named_without_its_tokens: f"{_BAD_KV}|another key or salt",
    keys_share_one_cache: "another key or salt",
    pages_are_renumbered_but_not_copied: _BAD_KV,
    steps_lost_with_the_ring_are_not_resent: "no step is in flight|never answers every request",
    a_page_is_never_given_back: "pages leak in the page table|never answers every request",
    shards_are_not_told_of_free_pages: "pages leak on",
    a_move_ignores_the_overlap: "is over its memory",
    a_move_is_not_made_live: "a planned move re",
    survivors_drop_their_layers: "survivors reload",
    a_recovery_halves_the_context: "the context dropped",
    a_standby_leaves_the_lost_layers_out: "not covered once",
    the_coordinator_never_rests: "the plan changes after Ready",
}
# Tried first, to spare the seeds before them. One that has stopped catching its bug only costs time.
LIKELY_SEEDS = {
    a_move_ignores_the_overlap: 55,
    a_move_is_not_made_live: 22,
    cached_pages_outlive_a_loss: 25,
    pages_are_renumbered_but_not_copied: 26,
}


@pytest.mark.parametrize("bug", PLANTED, ids=lambda bug: bug.__name__)
def test_the_simulation_catches(bug, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=f"(?s)({PLANTED[bug]}).*LAYERLINE_SIMULATION_SEED="):
        for seed in sorted(range(100), key=lambda seed: seed != LIKELY_SEEDS.get(bug)):
            run_seed(seed)


@pytest.mark.parametrize("bug", PLANTED_IN_UPGRADES, ids=lambda bug: bug.__name__)
def test_in_an_upgrade_the_simulation_catches(bug, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises((AssertionError, LayerlineError), match=PLANTED_IN_UPGRADES[bug]):
        for seed in range(100):
            run_seed(seed, upgrading=True)
