"""Settings that this release added, for a coordinator that knows them and for one that drops them."""

import pytest

from layerline.protocol.directive import EngineOptions
from support.sized_world import SizedWorld, group
from support.world import FakeConnection, operated


@pytest.mark.parametrize("is_current", [False, True])
async def test_new_settings_do_not_keep_the_directive_from_settling(monkeypatch, is_current):
    directives, apply = [], FakeConnection.apply

    async def as_its_release_does(peer, directive):
        directives.append(directive)
        known = directive.api if is_current else directive.api.model_copy(update={"allowed_hosts": ()})
        options = directive.shortcuts if is_current else EngineOptions()
        await apply(peer, directive.model_copy(update={"api": known, "shortcuts": options}))
        peer._change(source_tls=is_current)

    monkeypatch.setattr(FakeConnection, "apply", as_its_release_does)
    async with operated(SizedWorld(), monkeypatch) as world:
        await world.start(
            shards=[group("all", 2000)],
            service={"allowedHosts": ["llm.example"]},
            runtime={"decodeThreads": 2},
        )
        await world.reconciles(3)
        given = len(directives)
        await world.reconciles(3)
    assert len(directives) == given
    assert (directives[-1].api.allowed_hosts == ("llm.example",)) == is_current
    assert directives[-1].shortcuts.decode_threads == (2 if is_current else None)
