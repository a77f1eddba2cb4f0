"""A tiny expert model, and plans that keep some layers' experts in host memory."""

import numpy as np

from support.tiny import write_tiny_model

EXPERTS, USED, HIDDEN, INNER = 4, 2, 64, 64
# Between them these have biases, scales, a fused gate, norms of their own, latent experts with and without a
# norm, routing by token, shared experts with and without an output gate, and dense layers.
VARIANTS = ["gpt-oss", "gemma4-moe", "nemotron-h-latent", "kimi-k3", "deepseek4", "qwen35moe"]


def write_expert_model(path, layers=4, edit=None):
    """Writes a model like Mixtral. The experts are float32."""

    def with_experts(writer, tensors):
        rng = np.random.default_rng(1)
        writer.add_feed_forward_length(INNER)
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(USED)
        for layer in range(layers):
            shapes = {"gate_inp": (EXPERTS, HIDDEN), "down_exps": (EXPERTS, HIDDEN, INNER)}
            shapes |= dict.fromkeys(["gate_exps", "up_exps"], (EXPERTS, INNER, HIDDEN))
            for role in ("gate", "up", "down"):
                del tensors[f"blk.{layer}.ffn_{role}.weight"]
            for role, shape in shapes.items():
                tensors[f"blk.{layer}.ffn_{role}.weight"] = rng.standard_normal(shape, np.float32) / 6
        if edit:
            edit(writer, tensors)

    return write_tiny_model(path, layers=layers, hidden=HIDDEN, tied=False, edit=with_experts)


def offloading(plan, layers, threads=2):
    """Returns `plan` with the experts of `layers` in the host memory of whichever stages have them."""
    stages = []
    for stage in plan.assignments:
        own = tuple(layer for layer in sorted(layers) if layer in stage.layers.indices)
        stages.append(stage.model_copy(update={"host_experts": own, "host_threads": threads if own else 0}))
    return plan.model_copy(update={"assignments": tuple(stages)})


def layers_with_experts(architecture):
    return [index for index, layer in enumerate(architecture.blocks) if layer.experts]


async def reported_on_host(coordinator):
    """Returns the layers whose experts the serving shards say that they have in host memory."""
    monitor, stages = coordinator.served.supervisor.monitor, coordinator.describe().plan.stages
    await monitor.refresh(stages)
    return sorted(
        i for state in monitor.states_of(stages) for held in state.holdings for i in held.host_experts
    )
