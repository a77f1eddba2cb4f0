"""From a seed: a cluster, its clients and a schedule of faults."""

import asyncio
import random
from dataclasses import dataclass

from layerline.control.desired_state import Rebalancing
from layerline.planner.candidate import Limits
from layerline.protocol.plan import PAGE_TOKENS
from simulation import clock, faults, model
from simulation.model import LAYER_BYTES, MIB
from simulation.owner import Group
from simulation.world import Setup, simulate

_BESIDE_THE_LAYERS = 185 * MIB  # the process, headroom, workspace, embedding and head


@dataclass
class RandomSetup(Setup):
    least_count: int = 1  # of the first group, with which the model still fits
    affordable_tokens: int = 0  # a pool that fits even then
    roomy: bool = False  # any one shard could hold everything, and the pool is never full


def random_setup(choices):
    layers, tied = choices.randint(4, 9), choices.random() < 0.5
    step_tokens = choices.choice([8, 32, 64])
    if choices.random() < 0.7:  # a pool so small that requests are preempted
        profile, tokens = model.profile(layers, 128, 64 << 10, tied), choices.choice([96, 160])
        limits = Limits(context=96, cache_tokens=choices.choice([None, tokens]), step_tokens=step_tokens)
        roomy = False
    else:
        profile, tokens = model.profile(layers, 8192, 2 << 10, tied), 4096
        limits, roomy = Limits(step_tokens=step_tokens), choices.random() < 0.6

    least, others = choices.randint(1 + roomy, 3), choices.randint(0, 1)
    layer = LAYER_BYTES + tokens * profile.layers[0].kv_bytes_per_token
    share = 2 * layers if roomy else -(-layers // (least + others)) * choices.choice([1, 1, 1.2, 1.6, 2])
    memory = int(1.02 * (share * layer + _BESIDE_THE_LAYERS))
    groups = [Group("a", least + choices.randint(0, 1), memory, spares=choices.choice([0, 0, 1]))]
    if others:
        groups.append(Group("b", 1, int(memory * choices.uniform(1, 1.5)), speed=choices.choice([0.5, 1, 2])))
    # Enough for an equal share each, even while one pod more is on its way out.
    pods = least + 2 + others + groups[0].spares
    return RandomSetup(
        groups,
        profile,
        limits,
        nodes=choices.randint(2, 4),
        shared_memory=pods * memory if choices.random() < 0.1 else None,
        least_count=least,
        affordable_tokens=tokens,
        roomy=roomy,
    )


def in_teams(setup, ranks):
    """With so many shards in the place of each."""
    for group in setup.groups:
        group.count *= ranks
    setup.least_count *= ranks
    setup.shared_memory = setup.shared_memory and setup.shared_memory * ranks
    setup.profile = setup.profile.model_copy(update={"ranks": ranks})
    return setup


def run_seed(seed, *, upgrading=False, ranks=1):
    """Returns the log of what happened."""
    choices = random.Random(seed)
    setup, planned = in_teams(random_setup(choices), ranks), choices.random() < 0.3

    async def story(world):
        world.start_clients(choices.randint(1, 5))
        struck = []
        kinds = faults.PLANNED if planned else faults.PLANNED + 2 * faults.UNPLANNED
        if upgrading:
            struck.append(choices.choice([faults.upgrade, faults.upgrade, faults.upgrade_badly]))
            struck[0](world, None)
            kinds += faults.EDITS * (1 if planned else 2)
        for _ in range(choices.randint(1, 5)):
            # Often close on the heels of the last, to land in a recovery or a move.
            await asyncio.sleep(choices.uniform(0, choices.choice([0.5, 2, 8])))
            fault = choices.choice(kinds)
            if pods := [pod for pod in world.owner.staying() if pod.running]:
                pod = choices.choice(pods)
                world.say(f"{fault.__name__} {pod.name}")
                fault(world, pod)
                struck.append(fault)
        await asyncio.sleep(choices.uniform(1, 8))
        await world.stop_clients()
        await _settle(world)
        if not upgrading:
            _check_costs(world, struck)
        return world.log

    try:
        return simulate(setup, story, seed)
    except Exception as error:
        error.add_note(f"{setup.groups} {setup.limits}\nrun it again with LAYERLINE_SIMULATION_SEED={seed}")
        raise


async def _settle(world):
    owner = world.owner
    # Or the last request's steps could rightly tip a slow shard over the threshold.
    world.setup.rebalancing = Rebalancing(enabled=False)

    def is_over():
        flaps = owner.loop._flaps
        return (
            world.network.whole
            and not owner.paused
            and all(
                pod.running and not pod.leaving and not flaps.is_set_aside(pod.name, clock.now())
                for pod in owner.pods
            )
        )

    await world.until(is_over, "gets its pods back")
    await asyncio.sleep(2)
    await _end_the_upgrade(world)
    if any(pod.oom_kills for pod in owner.pods):
        # With less memory than before, the user's latest change may rightly be refused.
        await world.until(lambda: owner.report.phase in ("Ready", "Failed"), "settles")
        if owner.report.phase == "Failed" and owner.report.problem.reason == "ModelDoesNotFit":
            return await world.ask([1, 2, 3], 3)
    await world.until_ready()
    while not is_over():
        await world.until(is_over, "gets its pods back")
        await world.until_ready()
    await asyncio.sleep(2)  # idle shards are dismissed after the switch
    await world.check_calm()
    if owner.limits.cache_tokens and not any(pod.oom_kills for pod in owner.pods):
        assert world.state.plan.sizing.pages * PAGE_TOKENS == owner.limits.cache_tokens, (
            "the pool stays shrunk"
        )
    return None


async def _end_the_upgrade(world):
    """A bad model must have been refused, and a good one must be served once it is left in peace."""
    owner = world.owner
    if len(world.releases) == 1:
        return
    for attempt in ("first", "second"):
        await world.until_report(
            lambda r: r.phase in ("Ready", "Failed") and not r.upgrading, "ends the upgrade"
        )
        if owner.release.flaw or not owner.report.rejection:
            break
        assert owner.report.rejection.reason in ("UpgradeInterrupted", "ModelDoesNotFit"), (
            owner.report.rejection
        )
        owner.attempt = attempt
    serving = world.releases[world.served.model.revision]
    assert not serving.flaw, "a bad model serves"
    if owner.release.flaw:
        assert owner.report.rejection, "a bad model is not refused"
        owner.release = serving
    elif not any(pod.oom_kills for pod in owner.pods):
        assert serving == owner.release, "the wrong model serves"


def _check_costs(world, struck):
    if len(struck) == 1 and struck[0] not in (faults.flap, faults.lose_node):
        assert not world.reloads, f"survivors reload {world.reloads}"
    if all(fault in faults.PLANNED for fault in struck):
        if world.setup.roomy:
            assert not world.state.counters.recomputed_tokens, "a planned move recomputes"
        if faults.drain not in struck and faults.scale not in struck:
            assert not world.rebuilding_steps, "a planned move rebuilds KV"
