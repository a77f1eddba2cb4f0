"""A shard that computes nothing. All else is real: its control requests, its links and its messages."""

import sys

import numpy as np

from layerline.protocol.proto.layerline_pb2 import Sample, StepResult

# Among SmolLM2's tokens these are all ASCII, so each is an event. Some need escaping in JSON.
TOKENS = range(1000, 1128)
seeds = {}  # by sequence slot


def token_at(position, seed):
    """The tokens have no period, so that drafts are as seldom right as in free prose."""
    return TOKENS[hash((position, seed)) % 1_000_003 % len(TOKENS)]


def sample(chunk):
    if not chunk.samples_again:
        seeds[chunk.slot] = chunk.sampling.seed
    position, accepted = chunk.position + chunk.length - len(chunk.draft_tokens), 0
    for drafted in chunk.draft_tokens:
        if drafted != token_at(position + accepted, seeds[chunk.slot]):
            break
        accepted += 1
    return Sample(token=token_at(position + accepted, seeds[chunk.slot]), accepted=accepted)


def answer_at_once(stage, step, _received=None):
    step.next_layer = stage.layers.stop
    step.layer_seconds.append(1e-6)
    step.stage_seconds.append(1e-6 * len(stage.layers))
    if stage.layers.stop < stage.model.architecture.layers:
        return step
    samples = list(map(sample, step.chunks))
    positions, slots = (np.frombuffer(own, "<u4") for own in (step.decodes.positions, step.decodes.slots))
    decoded = np.array(list(map(token_at, (positions + 1).tolist(), map(seeds.get, slots.tolist()))), "<u4")
    return StepResult(
        id=step.id,
        samples=samples,
        decoded=decoded.tobytes(),
        layer_seconds=step.layer_seconds,
        stage_seconds=step.stage_seconds,
    )


if __name__ == "__main__":
    from layerline_shard.runner.stage import Stage
    from layerline_shard.server.launch_config import LaunchConfig
    from layerline_shard.server.process import run_shard

    Stage.run = answer_at_once
    run_shard(LaunchConfig(host="127.0.0.1", port=int(sys.argv[1])))
