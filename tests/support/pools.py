"""Runs the real scheduler on a plan's sizing with no model, to see what its pools are good for."""

from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Generation, Sample, StepResult
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.sequence.sequence import Sequence


def scheduler_for(profile, sizing, clients, tokens, output=16):
    """Returns a scheduler with a different prompt of so many tokens from each client."""
    scheduler = Scheduler((), layout=CacheLayout.of(profile))
    scheduler.set_options(EngineOptions(guesses=0))
    scheduler.configure(sizing, 1)
    for client in range(clients):
        scheduler.add(Sequence.of(Generation(tokens=[client] * tokens, max_tokens=output)))
    return scheduler


def steps_of(scheduler):
    """Yields each step before it is completed, until no request is left."""
    while steps := list(iter(scheduler.next_step, None)):
        for step in steps:
            yield step
            scheduler.complete(StepResult(id=step.id, samples=[Sample(token=1) for _ in step.chunks]))
    assert not scheduler.running and not list(scheduler.waiting)


def num_running_at_once(profile, sizing, clients, tokens):
    """Returns how many of the clients are admitted together."""
    scheduler = scheduler_for(profile, sizing, clients, tokens)
    scheduler.next_step()
    return len(scheduler.running)
