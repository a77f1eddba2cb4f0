"""Small models, shards and plans in round numbers."""

from layerline.models.profile import ModelProfile, MtpProfile, PartProfile
from layerline.planner.candidate import Candidate
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef
from layerline.protocol.shard_state import Capabilities, Memory, ShardState

MIB = 1 << 20
LOCATION = ModelLocation(name="model", content="r", url="", size=0)


def model(layers=8, context=1024, kv_bytes=1024, **changes):
    """A layer is 100 MiB, and by default its KV for 1,024 tokens is 1 MiB. Workspace is about 25 MiB."""
    return ModelProfile(
        architecture="llama",
        context=context,
        hidden=8,
        feed_forward=8,
        attention_width=8,
        vocabulary=8,
        embedding_bytes=0,
        layers=(PartProfile(weight_bytes=100 * MIB, macs=0, kv_bytes_per_token=kv_bytes),) * layers,
        head=PartProfile(weight_bytes=0, macs=0),
        tied=False,
    ).model_copy(update=changes)


def grouped_model(kinds, context=1 << 17, slot_mib=4):
    """Has a layer for each letter: full attention, a window of 1,024, recurrent state, or only an MLP.

    A capital reads the KV of the last layer with that letter. A layer's KV for 1,024 tokens is 4 MiB.
    """
    parts = [
        PartProfile(
            weight_bytes=100 * MIB,
            macs=0,
            kv_bytes_per_token=4096 * (kind in "fw"),
            windowed=kind == "w",
            state_bytes=slot_mib * MIB * (kind == "r"),
            kv_source=kinds.rindex(kind.lower(), 0, index) if kind.isupper() else None,
        )
        for index, kind in enumerate(kinds)
    ]
    return model(context=context).model_copy(update={"layers": tuple(parts), "window": 1024 * ("w" in kinds)})


def with_mtp(profile, weight_mib=100):
    """Adds an MTP head, whose copy of the embedding is 30 MiB, and whose KV for 1,024 tokens is 1 MiB."""
    head = MtpProfile(
        weight_bytes=weight_mib * MIB, embedding_bytes=30 * MIB, kv_bytes_per_token=1024, width=8
    )
    return profile.model_copy(update={"mtp": head})


def shard(name, mib, speed=1, pin=None, **more):
    return Candidate(name, mib * MIB, 0, speed * 1e9, 1e12, pin=pin and span(*pin), **more)


def span(start, end):
    return LayerRange(start=start, end=end)


def state(name, mib, *, held=0, free=None, pool=None, cores=2, speed=1, incarnation="first"):
    return ShardState(
        incarnation=incarnation,
        capabilities=Capabilities(
            device="cpu",
            backend="native",
            instruction_set="none",
            gpus=(),
            core_pool=pool or name,
            cores=cores,
            threads=1,
            bytes_per_second=speed * 1e9,
            macs_per_second=1e12,
        ),
        memory=Memory(
            pool=pool or name, limit=mib * MIB, free=(free or mib) * MIB, process=0, held=held * MIB
        ),
        coordinator="",
        epoch=0,
        phase="Empty",
        stopping=False,
        holdings=(),
        progress={},
        fetched_bytes=0,
        refetched_bytes=0,
    )


def plan_of(layout):
    stages = [
        Assignment(
            ranks=[ShardRef(name=name, address="") for name in p.shard.names],
            threads=1,
            layers=p.layers,
            memory=p.memory,
            host_experts=p.host_experts,
        )
        for p in layout.placements
    ]
    return Plan(model=LOCATION, sizing=layout.sizing, assignments=stages)


def split_of(layout_or_plan):
    """Returns each stage's name and number of layers, as in `a3 b5`."""
    plan = layout_or_plan if isinstance(layout_or_plan, Plan) else plan_of(layout_or_plan)
    return " ".join(f"{stage.display_name}{len(stage.layers.indices)}" for stage in plan.stages)
