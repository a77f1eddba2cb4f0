"""A coordinator collects garbage seldom, and must still let go of a model that it no longer serves."""

import gc
import weakref

from layerline.protocol.directive import Timeouts
from layerline_coordinator.engine import garbage_collection
from layerline_coordinator.server.http_server import bind, serving_http
from support.family_runs import until
from support.pipelines import coordinating, plan_for, switch
from support.runtime import served_file
from support.tiny import write_tiny_model


async def test_a_replaced_model_is_freed_although_nothing_is_allocated(tmp_path, forked_shards, monkeypatch):
    monkeypatch.setattr(garbage_collection, "_FULL_COLLECTION_SECONDS", 0.3)
    old, new = (write_tiny_model(tmp_path / f"{layers}.gguf", layers=layers) for layers in (1, 2))
    with served_file(old) as first, served_file(new) as second:
        plan = plan_for(first, forked_shards, [0, 1])
        async with (
            coordinating(plan, patience=Timeouts(hold_seconds=1)) as coordinator,
            serving_http(coordinator, bind("127.0.0.1", 0)),
        ):
            engine = weakref.ref(coordinator.served.engine)
            gc.collect()  # In a server the engine would be in the oldest generation by now.
            await switch(coordinator, plan_for(second, forked_shards, [0, 2]))
            await until(lambda: engine() is None)
