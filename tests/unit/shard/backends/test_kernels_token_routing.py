"""Tests routing by a table of token ids, from the file's entries to the experts' weights."""

import numpy as np
import pytest
import torch

from layerline.errors import LayerlineError
from layerline.models.features import ExpertRouting, ExpertScoring
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.model.token_routing import routing_table
from support.ops import NATIVE, assert_close, backend, every_backend, on

ROUTING = ExpertRouting(6, 3, ExpertScoring.SQRT_SOFTPLUS, scale=1.5)
ENTRIES = np.array([[5, 0, 3], [2, 2, 4], [0, 0, 0], [1, 5, 1]], np.int32)


def route(ops, logits, tokens, table=None):
    table = routing_table(ENTRIES, ROUTING.experts, "table") if table is None else table
    batch = batch_of([SequenceChunk(length=len(logits), pages=[0])], tokens=tokens)
    return ops.route_by_token(on(ops, logits), ROUTING, torch.from_numpy(table).to(ops.device), batch)


@every_backend
def test_each_expert_is_chosen_once_and_weighs_as_often_as_it_is_listed(name):
    tokens, logits = [3, 0, 2, 1, 3], np.random.default_rng(0).normal(0, 3, (5, 6))
    logits[1] -= 40  # The scores are tiny, but their sum still divides them.
    chosen, weights = route(backend(name), logits, tokens)
    assert [len(set(row)) for row in chosen.tolist()] == [3] * 5

    scores = np.sqrt(np.logaddexp(0, logits)) * [np.bincount(row, minlength=6) for row in ENTRIES[tokens]]
    by_expert = torch.zeros(5, 6).scatter(1, chosen.cpu().long(), weights.cpu())
    assert_close(by_expert, 1.5 * scores / scores.sum(1, keepdims=True), 5e-6)


@pytest.mark.parametrize("entry", [6, -1, 1 << 16])
def test_an_expert_that_does_not_exist_is_refused_at_load(entry):
    with pytest.raises(
        LayerlineError, match=f"tensor table routes a token to expert {entry}, and there are only 6"
    ):
        routing_table(np.array([[0, 1], [2, entry]], np.int32), 6, "table")


@every_backend
def test_missing_and_unknown_tokens_are_not_routed(name):
    ops, logits = backend(name), np.zeros((2, 6))
    with pytest.raises(ValueError, match="token ids"):
        route(ops, logits, [])
    if name == "triton":  # A kernel cannot raise.
        chosen, weights = route(ops, logits, [0, 4])
        assert chosen[1].sort().values.tolist() == [0, 3, 5] and weights[1].isnan().all()
    else:
        with pytest.raises(ValueError, match="outside the vocabulary"):
            route(ops, logits, [0, 4])


def test_a_bad_table_never_reaches_the_kernel():
    with pytest.raises(ValueError, match="no such expert"):
        route(backend(NATIVE[0]), np.zeros((1, 6)), [0], np.full((1, 2, 3), 6, np.int16))
