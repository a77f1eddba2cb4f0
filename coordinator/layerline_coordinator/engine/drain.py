"""Waits for a model's running requests to end, so that it or its shards can go."""

import asyncio
from collections.abc import Callable

from layerline.control.rollout_deadline import hold_budget_seconds
from layerline.errors import LayerlineError
from layerline_coordinator.engine.engine import Engine

_POLL_SECONDS = 0.05


async def drain(
    engine: Engine, limit: float | None = None, check: Callable[[], object] = lambda: None
) -> None:
    """Returns once the engine has no request that could not simply start again. It must be holding new ones.

    A stream that makes progress is waited for, unless `limit` seconds are given. `check` is called
    throughout, and may raise to give the drain up.
    """

    async def wait(seconds: float | None) -> bool:
        started = _now()
        while not engine.drained:
            if seconds is not None and _now() - started >= seconds:
                return False
            check()
            engine.fail_stalled()
            await asyncio.sleep(_POLL_SECONDS)
        return True

    if limit is not None:
        if not await wait(limit):
            engine.fail_begun(drain_limit_error(limit))
    elif not await wait(hold_budget_seconds(engine.hold_seconds)):
        # New requests are let in only once, or an endless supply of long streams would keep the old model for
        # good.
        await _serve_beside_stragglers(engine, check)
        await wait(None)


async def drain_while_serving(engine: Engine) -> None:
    """Does what `drain` does, but raises if the engine loses its shards meanwhile."""
    await drain(engine, check=engine.raise_any_outage)


def drain_limit_error(seconds: float) -> LayerlineError:
    """Returns the error for a stream that an upgrade's drain limit has cut off."""
    return LayerlineError(
        "DrainLimit", f"the model is being upgraded, and this completion did not end within {seconds:g} s"
    )


async def _serve_beside_stragglers(engine: Engine, check: Callable[[], object]) -> None:
    """Lets new requests run for as long as the present streams go on, which may be hours."""
    stragglers = [sequence for sequence in engine.handles if sequence.begun or sequence.pages]
    mark, moved_at = None, _now()
    with engine.force_admission():
        while stragglers := [sequence for sequence in stragglers if not sequence.done]:
            # The newcomers' steps would hide from the engine that the stragglers have stalled.
            if mark != (latest := [(len(s.tokens), s.num_computed_tokens) for s in stragglers]):
                mark, moved_at = latest, _now()
            elif _now() - moved_at >= engine.stall_seconds:
                return
            check()
            engine.fail_stalled()
            await asyncio.sleep(_POLL_SECONDS)


def _now() -> float:
    return asyncio.get_running_loop().time()
