"""Times the coordinator's work on a decode step, with a shard that answers at once and is not timed.

The time runs from a result's bytes to the next step's bytes. It includes waking the task of each stream, but
not what that task then does with its token. The options are the defaults, so n-gram searches count too.
"""

import argparse
import asyncio
import random
import time
from array import array
from collections import deque
from statistics import fmean
from unittest.mock import Mock

import uvloop

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_STEP_ROWS, Sizing, pages_for
from layerline.protocol.pool_sizes import window_pool_pages
from layerline.protocol.proto.layerline_pb2 import Generation, Sample, Sampling, Step, StepResult
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.engine.garbage_collection import collecting_seldom
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.scheduler.scheduler import Scheduler

VOCABULARY = 128_000
LAYOUTS = {
    "full": CacheLayout(),
    "windowed": CacheLayout(1024, ((CacheGroup.WINDOW,), (CacheGroup.FULL,))),
    "hybrid": CacheLayout(0, ((CacheGroup.STATE,), (CacheGroup.FULL,))),
}
_WARM_UP_STEPS = 32


def answer(step, rng):
    """Returns a result with random tokens, and with the time of a device that takes 4 ms for 64 of them."""
    return StepResult(
        id=step.id,
        decoded=array("I", rng.choices(range(VOCABULARY), k=len(step.decodes.slots) // 4)).tobytes(),
        samples=[Sample(token=rng.randrange(VOCABULARY)) for _ in step.chunks],
        layer_seconds=[1e-4],
        stage_seconds=[3e-3 + len(step.tokens) / 64e3],
    )


async def _read(handle):
    while True:
        await handle.next()


async def _measure(sequences, context, steps, layout, greeting):
    rng, sent, length = random.Random(0), deque(), context + steps + 4 * _WARM_UP_STEPS
    engine = Engine(Scheduler({VOCABULARY}, layout=layout), 60, Mock())
    # The prompts go in one step, so that all the sequences decode together from then on.
    sizing = Sizing(
        context=length,
        pages=sequences * (pages_for(length) + 2),
        step_tokens=sequences * context,
        step_rows=MAX_STEP_ROWS,
        window_pages=layout.window and window_pool_pages(layout.window, sequences * context, sequences),
        state_slots=4 * sequences * layout.recurrent,
    )
    engine.configure(sizing, 1)
    text, readers = rng.choices(range(VOCABULARY), k=context + sequences), []
    for number in range(sequences):
        prompt = text[number : context + number - number % 16]
        request = Generation(
            tokens=prompt, max_tokens=length - context, sampling=Sampling(temperature=1, top_p=1)
        )
        readers.append(asyncio.create_task(_read(engine.submit(request))))
    engine.connect(lambda step: sent.append(step.SerializeToString()), 1, [greeting])
    seconds, sizes = [], []
    while len(seconds) < _WARM_UP_STEPS + steps:
        await asyncio.sleep(0)
        step = Step.FromString(sent.popleft())
        result = answer(step, rng).SerializeToString()
        started = time.thread_time()
        engine.complete(StepResult.FromString(result))
        seconds.append(time.thread_time() - started)
        sizes.append(len(step.decodes.slots) // 4 + len(step.chunks))
    for reader in readers:
        reader.cancel()
    # If the scheduler divides the sequences among several steps, those count as one.
    return fmean(seconds[_WARM_UP_STEPS:]) * sequences / fmean(sizes[_WARM_UP_STEPS:])


def seconds_per_step(sequences, context, steps=256, kind="full", *, slots=True):
    """Returns the mean CPU time of a step for so many sequences, each with about `context` tokens."""
    greeting = StepResult(keeps_slots=slots, overlaps=slots)

    async def measure():
        with collecting_seldom():
            return await _measure(sequences, context, steps, LAYOUTS[kind], greeting)

    return uvloop.run(measure())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 32768])
    parser.add_argument("--kind", choices=LAYOUTS, default="full", help="the model's cache groups")
    parser.add_argument("--whole-chunks", action="store_true", help="as for shards that keep no slots")
    options = parser.parse_args()
    for sequences in options.sequences:
        for context in options.contexts:
            seconds = seconds_per_step(sequences, context, kind=options.kind, slots=not options.whole_chunks)
            print(f"{sequences:4} sequences of {context:6} tokens: {1e3 * seconds:.3f} ms a step")


if __name__ == "__main__":
    main()
