"""Simulated probes of GPUs and their hosts, and a small model with routed experts."""

from layerline.models.profile import ExpertProfile, PartProfile
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.shard_state import Gpu, HostSpeeds, Memory
from support.planning import MIB, model, state

GIB = 1024  # in MiB, as sizes are given here
HOST_PROCESS_MIB = 900


def expert_model(layers=8, context=1024, dense_mib=50, expert_mib=1000, share=1 / 16, kv_bytes=1024):
    """`expert_mib` is the size of each layer's routed experts, or a list of such sizes."""
    sizes = expert_mib if isinstance(expert_mib, list) else [expert_mib] * layers
    parts = [
        PartProfile(
            weight_bytes=(dense_mib + size) * MIB,
            macs=round((dense_mib + share * size) * MIB),
            kv_bytes_per_token=kv_bytes,
            idle_bytes=round((1 - share) * size * MIB),
            expert_bytes=size * MIB,
            expert_share=share,
            expert_macs=round(share * size * MIB),
            streamed=size > 0,
        )
        for size in sizes
    ]
    experts = ExpertProfile(width=8, inner=8, used=2, matrix_bytes=MIB)
    return model(context=context).model_copy(update={"layers": tuple(parts), "experts": experts})


def cpu_state(pod, mib, *, cores=16, gb_per_second=80, others_mib=0):
    """A CPU shard in a container of `mib`, of which other processes take `others_mib`."""
    blank = state(pod, mib, free=mib - others_mib, cores=cores)
    speeds = {"threads": cores, "bytes_per_second": gb_per_second * 1e9, "macs_per_second": cores * 80e9}
    return blank.model_copy(
        update={"capabilities": blank.capabilities.model_copy(update=speeds), "sequence_slots": True}
    )


def gpu_state(pod, card_mib, host_mib, *, number=0, gpus=1, card_gb_per_second=900, **host):
    """One of a pod's `gpus`. Without `card_mib` it is integrated, and without `host_mib` it is old."""
    cpu = cpu_state(pod, host_mib or 1, others_mib=gpus * HOST_PROCESS_MIB, **host)
    on_host = cpu.memory.model_copy(update={"process": HOST_PROCESS_MIB * MIB}) if host_mib else None
    card = (
        {"pool": f"{pod}-card-{number}", "limit": card_mib * MIB, "free": card_mib * MIB} if card_mib else {}
    )
    memory = cpu.memory.model_dump() | card | {"host_used": HOST_PROCESS_MIB * MIB, "host": on_host}
    speeds = HostSpeeds(**cpu.capabilities.model_dump(), upload_bytes_per_second=20e9)
    own = {
        "device": f"cuda:{number}",
        "backend": "triton",
        "gpus": (Gpu(name="card", total_bytes=memory["limit"], free_bytes=memory["free"]),),
        "bytes_per_second": card_gb_per_second * 1e9,
        "macs_per_second": 1e14,
        "host": speeds if card_mib and host_mib else None,
    }
    return cpu.model_copy(
        update={
            "capabilities": cpu.capabilities.model_copy(update=own),
            "memory": Memory(**memory),
            "sequence_slots": bool(host_mib),
        }
    )


def pod_states(pod, cards_mib, host_mib, *, cpu=False, card_gb_per_second=900, **host):
    """Returns the states of a pod's GPUs, and with `cpu` of its CPU worker, by their names."""
    gpus = len(cards_mib)
    states = [
        gpu_state(pod, mib, host_mib, number=number, gpus=gpus, card_gb_per_second=card_gb_per_second, **host)
        for number, mib in enumerate(cards_mib)
    ]
    states += [cpu_state(pod, host_mib, others_mib=gpus * HOST_PROCESS_MIB, **host)] * cpu
    return {f"{pod}/{number}" if number else pod: own for number, own in enumerate(states)}


def probed(states, **pins):
    return candidates_from(states, dict.fromkeys(states) | pins, None)
