"""A real coordinator in this process, over real shards, under a plan that the test chooses."""

import asyncio
import contextlib
from itertools import pairwise
from unittest.mock import patch

from layerline.protocol.directive import Directive
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef, Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.serving.coordinator import Coordinator


def plan_for(location, addresses, cuts, *, threads=1, **sizes):
    """Each of `addresses` is a stage: one shard's address, or a tuple with that of each rank.

    `sizes` are fields of `Sizing`. The slots cost nothing to a model without recurrent layers.
    """
    groups = [stage if isinstance(stage, tuple) else (stage,) for stage in addresses]
    stages = [
        Assignment(
            ranks=[ShardRef(name=address, address=address) for address in group],
            threads=threads,
            layers=LayerRange(start=a, end=b),
            memory=None,
        )
        for group, (a, b) in zip(groups, pairwise(cuts), strict=False)
    ]
    sizing = Sizing(**{"context": 1024, "pages": 256, "step_tokens": 256, "state_slots": 32} | sizes)
    return Plan(model=location, sizing=sizing, assignments=stages)


def in_tp_groups(location, addresses, ranks=2, **options):
    """Returns the location and the stages that `plan_for` takes, with so many ranks in each stage."""
    options = location.options.model_copy(update={"tensor_parallel": ranks} | options)
    groups = [tuple(addresses[i : i + ranks]) for i in range(0, len(addresses) - ranks + 1, ranks)]
    return location.model_copy(update={"options": options}), groups


async def switch(coordinator, plan, **options):
    await coordinator.apply(Directive(plan=plan, **options))
    async with asyncio.timeout(120):
        while True:
            await asyncio.sleep(0.01)
            state = coordinator.describe()
            if state.plan == plan and state.phase == "Serving" and not state.changing_to:
                return


@contextlib.asynccontextmanager
async def coordinating(plan, **options):
    coordinator = Coordinator()
    try:
        await switch(coordinator, plan, **options)
        yield coordinator
    finally:
        await coordinator.close()


@contextlib.contextmanager
def unfinished(coordinator, tokens=1):
    """Keeps back each completion's last tokens, so that a change lands in mid-stream however slow it is."""

    def limited(may):
        return property(
            lambda s: may.fget(s) and s.max_length - len(s.tokens) - s.num_samples_in_flight > tokens
        )

    with patch.multiple(
        Sequence, may_sample=limited(Sequence.may_sample), may_run_ahead=limited(Sequence.may_run_ahead)
    ):
        yield
    coordinator.served.engine.admit(True)  # which sends the next step


async def generate(coordinator, tokens, count, seed=0, into=None, *, reuse=False, **sampling):
    """Returns each new token with its logits. No tokens are drafted while logits are returned."""
    sampling = Sampling(seed=seed, **{"temperature": 0.9, "top_p": 0.95, "return_logits": True} | sampling)
    revision = coordinator.served.model.revision
    request = Generation(
        revision=revision,
        tokens=tokens,
        max_tokens=count,
        ignore_eos=True,
        sampling=sampling,
        no_reuse=not reuse,
    )
    results = [] if into is None else into
    with contextlib.closing(coordinator.submit(request)) as handle:
        while len(results) < count:
            if token := await handle.next():
                results.append((token.id, token.logits))
    return results
