"""Waits for a model's running requests to end, so that it or its shards can go."""

import asyncio
from collections.abc import Callable

from layerline.control.rollout_deadline import hold_budget_seconds
from layerline.errors import LayerlineError
from layerline_coordinator.engine.engine import Engine

_POLL_SECONDS = 0.05


async def drain(
    engine: Engine, limit: float | None = None, look: Callable[[], object] = lambda: None
) -> None:
    """Returns once the engine, which must be holding new requests, has none that could not start again.

    A stream that makes progress is waited for, unless `limit` seconds are given. `look` is called
    throughout, and may raise to give the drain up.
    """

    async def wait(seconds: float | None) -> bool:
        started = _now()
        while not engine.drained:
            if seconds is not None and _now() - started >= seconds:
                return False
            look()
            engine.fail_stalled()
            await asyncio.sleep(_POLL_SECONDS)
        return True

    if limit is not None:
        if not await wait(limit):
            engine.fail_begun(drain_limit_error(limit))
    elif not await wait(hold_budget_seconds(engine.hold_seconds)):
        # Only once, or an endless supply of long streams would keep the old model for good.
        await _serve_beside_stragglers(engine, look)
        await wait(None)


async def drain_while_serving(engine: Engine) -> None:
    """Like `drain`, but raises if the engine loses its shards meanwhile."""
    await drain(engine, look=engine.raise_any_outage)


def drain_limit_error(seconds: float) -> LayerlineError:
    return LayerlineError(
        "DrainLimit", f"the model is being upgraded, and this answer did not end within {seconds:g} s"
    )


async def _serve_beside_stragglers(engine: Engine, look: Callable[[], object]) -> None:
    """Lets new requests run for as long as the present streams go on, which may be hours."""
    stragglers = [sequence for sequence in engine.handles if sequence.begun or sequence.pages]
    mark, moved_at = None, _now()
    with engine.force_admission():
        while stragglers := [sequence for sequence in stragglers if not sequence.done]:
            # The newcomers' steps would hide from the engine that these have stalled.
            if mark != (latest := [(len(s.tokens), s.num_computed_tokens) for s in stragglers]):
                mark, moved_at = latest, _now()
            elif _now() - moved_at >= engine.stall_seconds:
                return
            look()
            engine.fail_stalled()
            await asyncio.sleep(_POLL_SECONDS)


def _now() -> float:
    return asyncio.get_running_loop().time()
