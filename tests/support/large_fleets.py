"""The largest models on machines whose probes are made up, as the control loop first sees them."""

from layerline.control.desired_state import DesiredState, Member
from layerline.control.observed_state import ObservedState
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import Part
from support.planning import LOCATION, state
from support.published_shapes import deepseek_v4_flash, kimi_k2, quantised

# Each machine's GiB, cores, and GB a second for each core.
TWELVE = [(96, 32, 4), (32, 8, 6), (64, 16, 5), (24, 4, 9), (48, 12, 5), (16, 4, 7)] * 2
TWO = [(64, 16, 5)] * 2
# The hub's URL of a part is about this long, and a web server's ETag that long.
MODEL = LOCATION.model_copy(
    update={"url": "u" * 180, "parts": (Part(size=48 << 30, header_size=9999, validator="e" * 40),) * 32}
)


def trillion():
    return quantised(kimi_k2(), "Q2_K")


def flash():
    return quantised(deepseek_v4_flash(), "IQ2_XXS")


def observe(header, machines, model=MODEL):
    """Returns what the loop has seen once every shard has answered. Two shards share each node."""
    states = {
        (name := f"big-0-group-{index}-abcde"): state(name, gib << 10, cores=cores, speed=speed)
        for index, (gib, cores, speed) in enumerate(machines)
    }
    members = [
        Member(name=name, address=f"10.100.100.{i}:7001", node=f"node-{i // 2}")
        for i, name in enumerate(states)
    ]
    desired = DesiredState(model=model, members=tuple(members))
    return ObservedState(desired, profile_of(read_architecture(header)), states, (), {})
