"""Each invariant can fail: a bug is planted in the product's code, and some seed must find it."""

from dataclasses import replace
from functools import partial

import pytest

from layerline.control import decide, model_upgrades
from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.planner import replanning, side_by_side
from layerline.protocol.shard_requests import ReleaseRequest
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.groups.recurrent_state import RecurrentStateManager
from layerline_coordinator.kv_cache.groups.sliding_window import SlidingWindowManager
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.kv_cache.sequence_slots import SlotPool
from layerline_coordinator.pipeline.kv_migration import KVMigration
from layerline_coordinator.pipeline.plan_change import Pipeline
from layerline_coordinator.scheduler.decoding import DecodeScheduler
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.sequence.sampling_state import PenaltyState
from layerline_coordinator.sequence.sequence import Sequence
from layerline_operator.children.client import ChildClient
from layerline_operator.children.coordinator_pods import CoordinatorPods
from layerline_operator.children.source_pods import SourcePods
from layerline_operator.children.state_store import StateStore
from layerline_operator.policy import rollout
from layerline_operator.policy.observations import ClusterObservation
from layerline_operator.policy.pod_diff import PodDiff
from layerline_operator.policy.rollout_analysis import RolloutAnalysis
from simulation.clock import now
from simulation.group_faults import run_group_faults
from simulation.schedules import run_faults, run_rollout

BAD_KV = "a token is wrong|starts past the positions"
BUGS = []
run_upgrade = partial(run_faults, upgrading=True)


def caught(failure, by, seed, marks=()):
    """Registers a function that plants a bug. The schedule `by` must then fail with a match of `failure`.

    `seed` is tried first. If it has stopped finding the bug, the others are tried, which only costs time.
    """

    def register(plant):
        BUGS.append(pytest.param(plant, failure, by, seed, id=plant.__name__, marks=marks))

    return register


# These bugs are in the coordinator.


@caught(BAD_KV, run_faults, seed=1)
def lost_kv_is_not_recomputed(patch):
    patch(Scheduler, "lose_layers", lambda self, below: None)


@caught(BAD_KV, run_faults, seed=0)
def pages_written_during_a_copy_are_missed(patch):
    real = Scheduler.take_written_pages
    patch(
        Scheduler,
        "take_written_pages",
        lambda self, everything=False: {
            group: pages * everything for group, pages in real(self, everything=True).items()
        },
    )


@caught(BAD_KV, run_faults, seed=0)
def a_page_is_allocated_twice(patch):
    real = PagePool.allocate
    patch(PagePool, "allocate", lambda self, count: [page or 1 for page in real(self, count)])


@caught("no step is in flight|never finishes every request", run_faults, seed=1)
def steps_lost_with_the_pipeline_are_not_resent(patch):
    patch(Scheduler, "abort_in_flight", lambda self: self._in_flight.clear())


@caught("pages leak in the page pool|never finishes every request", run_faults, seed=0)
def a_page_is_never_freed(patch):
    real = PagePool.free
    patch(PagePool, "free", lambda self, pages: real(self, [page for page in pages if page != 5]))


@caught("pages leak on", run_faults, seed=0)
def shards_are_not_told_of_free_pages(patch):
    patch(PagePool, "take_dirty_free_pages", lambda self: [])


@caught(BAD_KV, run_faults, seed=2)
def cached_pages_outlive_a_loss(patch):
    patch(PagePool, "clear_prefix_cache", lambda self: None)


@caught(f"{BAD_KV}|another key or salt", run_faults, seed=0)
def a_prefix_hash_leaves_out_the_tokens(patch):
    patch(prefix_cache, "page_hash", lambda sequence, index: bytes([index + 1]))


@caught("another key or salt", run_faults, seed=2)
def keys_share_one_cache(patch):
    patch(prefix_cache, "page_hash", partial(prefix_cache._prefix_hash_in, ""))


@caught(BAD_KV, run_faults, seed=96)
def pages_are_renumbered_but_not_copied(patch):
    patch(ScheduledBatch, "move", lambda self, pages: None)


@caught("survivors reload", run_faults, seed=15)
def survivors_drop_their_layers(patch):
    real = Pipeline.change_to

    async def change_to(self, plan, epoch, *, overlap):
        self.epoch = epoch
        for stage in [] if self.engine.serving else plan.stages:
            self._forget(stage, keep=())
            await self._monitor[stage.leader].link.release(
                ReleaseRequest(**self._fence(plan), keep=(), pages=1)
            )
        await real(self, plan, epoch, overlap=overlap)

    patch(Pipeline, "change_to", change_to)


@caught("the plan changes after Ready", run_faults, seed=0)
def the_coordinator_never_rests(patch):
    patch(Pipeline, "_settings", property(lambda self: now() // 5))  # They seem to change every 5 s.


@caught("the model was replaced", run_upgrade, seed=4)
def old_streams_are_not_waited_for(patch):
    patch(Engine, "drained", True)


@caught("a token is wrong", run_rollout, seed=3)
def a_hand_over_loses_the_sampling_seed(patch):
    real = Sequence.remaining_request

    def remaining_request(self, revision):
        request = real(self, revision)
        request.sampling.seed += 2
        return request

    patch(Sequence, "remaining_request", remaining_request)


# These bugs are in the cache groups. The scheduler alone finds most of them soonest.


@caught(BAD_KV, run_group_faults, seed=0)
def a_window_lets_a_page_go_too_soon(patch):
    real = SlidingWindowManager.__init__
    patch(SlidingWindowManager, "__init__", lambda self, window: real(self, max(1, window - 16)))


@caught("pages leak on", run_group_faults, seed=0)
def shards_are_not_told_of_free_window_pages(patch):
    real = ScheduledBatch.release_empty_pages

    def release_empty_pages(self):
        released = real(self)
        self.step.ClearField("free_window_pages")
        return released

    patch(ScheduledBatch, "release_empty_pages", release_empty_pages)


@caught(f"{BAD_KV}|too many pending", run_group_faults, seed=10)
def a_lost_chunk_is_applied_to_the_state_again(patch):
    real = Scheduler._restart
    patch(Scheduler, "_restart", lambda self, some: real(self, some if some == self.running else []))


@caught(BAD_KV, run_group_faults, seed=11)
def a_checkpoint_forgets_its_pending_tokens(patch):
    real = RecurrentStateManager._publish
    patch(
        RecurrentStateManager,
        "_publish",
        lambda self, s, kept: real(self, s, kept._replace(covered=kept.position)),
    )


@caught(BAD_KV, run_group_faults, seed=4)
def slots_are_renumbered_but_not_copied(patch):
    real = ScheduledBatch.move
    patch(ScheduledBatch, "move", lambda self, moves: real(self, moves | {CacheGroup.STATE: {}}))


@caught(BAD_KV, partial(run_faults, kind="hybrid"), seed=0)
def a_move_leaves_the_state_behind(patch):
    real = KVMigration._pull
    patch(
        KVMigration,
        "_pull",
        lambda self, moves, pages, fence: real(self, moves, pages | {CacheGroup.STATE: []}, fence),
    )


@caught("pages leak in the page pool of STATE", partial(run_faults, kind="hybrid"), seed=0)
def a_slot_is_never_freed(patch):
    real = RecurrentStateManager._make_checkpoint

    def make_checkpoint(self, sequence, position):
        real(self, sequence, position)
        self.pool.allocate(self.pool.num_free > 4)

    patch(RecurrentStateManager, "_make_checkpoint", make_checkpoint)


# These bugs are in the sequence slots, and in scheduling ahead.


@caught(f"{BAD_KV}|pages that its slot lacks", run_group_faults, seed=3)
def a_slot_is_not_told_of_a_replaced_page(patch):
    patch(Sequence, "outdate_pages", lambda self, index: None)


@caught("a step that its slot has not seen", run_faults, seed=0)
def slots_outlive_their_pipeline(patch):
    real = SlotPool.resize
    patch(SlotPool, "free", lambda self, sequence: None)
    patch(SlotPool, "resize", lambda self, size, running: real(self, size, running) if size else None)


@caught("a token is wrong", run_group_faults, seed=3)
def a_new_slot_gets_only_the_prompt_s_penalties(patch):
    patch(PenaltyState, "count", lambda self, tokens: None)


@caught("must not be scheduled ahead", run_group_faults, seed=6)
def a_token_is_scheduled_ahead_of_draft_tokens(patch):
    real = DecodeScheduler._add

    def add(self, batch, chosen, decisions):
        real(self, batch, chosen, decisions)
        batch.allows_ahead = True

    patch(DecodeScheduler, "_add", add)


# These bugs are in the control loop and the planner.


@caught("is over its memory", run_faults, seed=0)
def a_move_ignores_the_overlap(patch):
    patch(replanning, "_has_room", lambda *_: True)


@caught("a planned move re", run_faults, seed=22)
def a_move_is_not_made_live(patch):
    patch(decide, "step_towards", lambda *_: None)


@caught("the context dropped", run_faults, seed=0)
def a_recovery_halves_the_context(patch):
    def replace_lost(profile, plan, *rest):
        sizing = plan.sizing.model_copy(update={"context": plan.sizing.context // 2})
        return replanning.replace_lost(profile, plan.model_copy(update={"sizing": sizing}), *rest)

    patch(decide, "replace_lost", replace_lost)


@caught("not covered once", run_faults, seed=0)
def a_standby_leaves_the_lost_layers_out(patch):
    def standbys(observed, plan, objective):
        return (plan.model_copy(update={"assignments": plan.assignments[1:]}),), ()

    patch(decide, "_standbys", standbys)


@caught("is over its memory", run_upgrade, seed=0)
def the_old_model_s_memory_is_not_counted(patch):
    patch(side_by_side, "beside", lambda profile, old, shards: list(shards))


@caught("never ends the rollout|never finishes every request", run_upgrade, seed=0, marks=pytest.mark.long)
def a_failed_upgrade_is_forgotten(patch):
    patch(model_upgrades, "_after_setback", lambda attempts, *_: attempts)


# These bugs are in the operator.


def patch_strategy(patch, **fields):
    real = rollout.current_strategy
    patch(rollout, "current_strategy", lambda *arguments: replace(real(*arguments), **fields))


@caught("a stream is cut", run_rollout, seed=2)
def pods_get_no_grace_period(patch):
    patch(ChildClient, "retire", ChildClient.write_off)


@caught("the Service has no endpoint", run_upgrade, seed=0)
def the_only_replica_leaves_the_service_to_upgrade(patch):
    real = CoordinatorPods.route

    async def route(self, routing):
        upgrading = any(state.upgrade for state in self.states.values())
        await real(self, routing.model_copy(update={"open": routing.open and not upgrading}))

    patch(CoordinatorPods, "route", route)


@caught("too many replicas are unavailable", run_rollout, seed=1)
def all_replicas_change_at_once(patch):
    patch_strategy(patch, max_unavailable=3)


@caught("the surge is too large", run_rollout, seed=0)
def the_surge_has_no_limit(patch):
    patch_strategy(patch, max_surge=3)


@caught("served beyond its canary", run_rollout, seed=8)
def a_canary_is_not_waited_for(patch):
    patch_strategy(patch, canary=False)


@caught("serves the wrong model", run_upgrade, seed=0)
def ready_only_means_available(patch):
    real = ClusterObservation.not_ready.func
    patch(ClusterObservation, "not_ready", property(lambda self: None if self.available else real(self)))


@caught("has the wrong image", run_rollout, seed=0)
def outdated_shards_are_kept(patch):
    patch(PodDiff, "_is_current", lambda self, pod: True)


@caught("a good edit is (rolled back|never rolled out)", run_rollout, seed=3)
def a_rollout_is_given_no_time(patch):
    real = RolloutAnalysis.failure

    def failure(self, observed, spec, **arguments):
        impatient = spec.rollout.model_copy(update={"progress_deadline_seconds": 1})
        return real(self, observed, spec.model_copy(update={"rollout": impatient}), **arguments)

    patch(RolloutAnalysis, "failure", failure)


@caught("never ends the rollout", run_rollout, seed=9, marks=pytest.mark.long)
def a_failed_rollout_is_not_rolled_back(patch):
    patch(rollout, "fail", lambda stored, problem: stored)


@caught("beyond its canary|too many replicas are unavailable", run_rollout, seed=4)
def a_restarted_operator_forgets_the_rollout(patch):
    real = StateStore.load

    async def load(self):
        return type(await real(self))()

    patch(StateStore, "load", load)


@caught("a pod is left over", run_rollout, seed=1)
def the_old_model_s_source_is_kept(patch):
    real, ever_wanted = SourcePods.ensure_pods, {}

    async def ensure_pods(self, models, pins, **arguments):
        ever_wanted.setdefault(self, {}).update(models)
        return await real(self, ever_wanted[self], pins, **arguments)

    patch(SourcePods, "ensure_pods", ensure_pods)


@pytest.mark.long
@pytest.mark.parametrize(("plant", "failure", "schedule", "likely_seed"), BUGS)
def test_the_simulation_catches(plant, failure, schedule, likely_seed, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises((AssertionError, LayerlineError), match=f"(?s)({failure}).*SIMULATION_SEED="):
        for seed in (likely_seed, *range(200)):
            schedule(seed)
