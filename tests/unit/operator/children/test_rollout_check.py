"""Which outcomes of the rollout check count against the model, and which are tried again."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from layerline.errors import UNREACHABLE, LayerlineError
from layerline.protocol.directive import Check
from layerline_operator.children import rollout_check
from layerline_operator.children.rollout_check import RolloutCheck


@pytest.mark.parametrize(("reason", "counts"), [("CheckFailed", True), (UNREACHABLE, False)])
async def test_only_the_models_own_failure_counts_and_a_passed_check_is_not_repeated(
    monkeypatch, reason, counts
):
    error, calls, check = LayerlineError(reason, "why"), [], RolloutCheck()

    async def fail_once(wanted):
        calls.append(wanted)
        if len(calls) == 1:
            raise error

    async def attempt():
        for _ in range(2):  # The first poll starts the call, and the second collects its result.
            check.poll("coordinator", Check())
            await asyncio.sleep(0)
        return check.passed, check.failure

    coordinator = SimpleNamespace(check=fail_once)
    monkeypatch.setattr(rollout_check, "CoordinatorClient", lambda _: nullcontext(coordinator))
    assert await attempt() == (False, error.problem if counts else None)
    assert await attempt() == await attempt() == (True, None)
    assert len(calls) == 2
