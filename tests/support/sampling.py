"""Drives a stage's sampler with made-up logits."""

import numpy as np
import torch

from layerline.protocol.proto.layerline_pb2 import Decodes, DraftRequest, Seen, SequenceChunk
from layerline_shard.backends.device_copies import as_rows, wait_for
from layerline_shard.sampling.sampler import NUM_SLOTS
from layerline_shard.sampling.selection import create_sampler
from support.ops import backend

NOT_FINITE = "not finite"


def seen_in(prompt, output=()):
    tokens = sorted({*prompt, *output})
    counts = [list(output).count(token) for token in tokens]
    return Seen(tokens=np.uint32(tokens).tobytes(), counts=np.uint32(counts).tobytes())


def mask_of(allowed):
    return np.packbits(allowed, bitorder="little").tobytes()


class SamplerRig:
    """The sampler of the backend with that name. A step's `decodes` are pairs of a slot and a position."""

    def __init__(self, name, vocabulary, max_rows=64):
        self.ops, self.max_rows = backend(name), max_rows
        self.sampler = create_sampler(self.ops, vocabulary, NOT_FINITE)
        self.last_tokens = torch.zeros(NUM_SLOTS, dtype=torch.int32, device=self.ops.device)

    def queue(self, logits, chunks=(), decodes=(), alternatives=()):
        slots, positions = np.uint32(decodes).reshape(-1, 2).T
        columns = Decodes(
            slots=slots.tobytes(),
            positions=positions.tobytes(),
            alternatives=np.uint32(alternatives).tobytes(),
        )
        self.plan = self.sampler.plan(columns, chunks, self.max_rows)
        rows = torch.tensor(np.float32(logits), device=self.ops.device)
        assert len(rows) == self.plan.rows
        pending = self.sampler.queue(self.plan, as_rows(rows), self.last_tokens)
        rows.fill_(np.nan)  # as the next step would overwrite them
        return pending

    def collect(self, pending, errors=None):
        wait_for(self.ops.device)
        return self.sampler.collect(pending, errors or {})

    def run(self, logits, chunks=(), decodes=(), alternatives=()):
        return self.collect(self.queue(logits, chunks, decodes, alternatives))


def drafted_after(proposer, *sequences, sampling, count):
    """Returns the samples of a step that has just yielded each sequence's last token, with their drafts."""
    vocabulary = 1 + max(tokens[-1] for tokens in sequences)
    chunks = [
        SequenceChunk(
            position=len(tokens) - 2,
            length=1,
            sampling=sampling,
            draft=DraftRequest(history=tokens[:-1], count=count),
        )
        for tokens in sequences
    ]
    rig = SamplerRig("cpu", vocabulary)
    result = rig.run([1000 * (np.arange(vocabulary) == tokens[-1]) for tokens in sequences], chunks)
    proposer.add_drafts(rig.plan, result)
    return result.samples[:]
