"""Tests the ops over stacks of matrices: experts, their routing, and a matrix for each head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from layerline.models.features import Activation, ExpertRouting, ExpertScoring
from layerline.models.ggml_types import TensorType as Type
from layerline_shard.backends.interface import FeedForward, Linear, Norm
from support.ops import (
    NATIVE,
    activated,
    assert_close,
    backend,
    every_backend,
    every_instruction_set,
    matrix,
    normalised,
    on,
    rounding,
)

EXPERTS, USED, TOKENS = 7, 3, 29
# A case has the types of gate, up and down, the hidden and inner widths, and the error allowed.
MLPS = {
    "floats": ((Type.F32, Type.F16, Type.BF16), 43, 61, 3e-6),
    "blocks": ((Type.Q4_K, Type.MXFP4, Type.Q8_0), 256, 96, 0.04),
    "few bits": ((Type.IQ2_XXS, Type.IQ1_M, Type.Q2_0), 256, 64, 0.04),
}
ROUTINGS = [
    ExpertRouting(8, 2),
    ExpertRouting(60, 4, normalize=False, scale=16.0),
    ExpertRouting(5, 5, ExpertScoring.SIGMOID),
    ExpertRouting(24, 6, ExpertScoring.SQRT_SOFTPLUS, scale=1.5),
    ExpertRouting(40, 6, groups=8, groups_used=3),
    ExpertRouting(64, 8, ExpertScoring.SIGMOID, scale=2.5, groups=8, groups_used=4, group_best=2),
]


class Experts:
    """A random mixture of experts on the backend `ops`, with its inputs and routing."""

    def __init__(self, ops, mlp):
        kinds, hidden, inner, self.tolerance = MLPS[mlp]
        rng = np.random.default_rng(1)
        shapes = [(EXPERTS, inner, hidden), (EXPERTS, inner, hidden), (EXPERTS, hidden, inner)]
        loaded, self.matrices = zip(
            *(matrix(ops, *pair, rng) for pair in zip(kinds, shapes, strict=True)), strict=True
        )
        self.biases = [rng.standard_normal(shape[:2]) for shape in shapes]
        scales = np.random.default_rng(2).uniform(0.3, 1.2, (3, EXPERTS))
        self.matrices = [stack * own[:, None, None] for stack, own in zip(self.matrices, scales, strict=True)]
        linears = [
            Linear(one, on(ops, bias.ravel()), on(ops, own))
            for one, bias, own in zip(loaded, self.biases, scales, strict=True)
        ]
        self.ops, self.mlp = ops, FeedForward(*linears, Activation.CLAMPED)
        self.x, self.norm = rng.standard_normal((TOKENS, hidden)), rng.uniform(0.01, 0.05, hidden)
        # One expert gets no token.
        self.chosen = np.array([rng.permutation([0, 1, 3, 4, 5, 6])[:USED] for _ in self.x], np.int32)
        self.weights = rng.uniform(0, 1, (TOKENS, USED))

    def run(self, rows):
        ops = self.ops
        x, chosen = on(ops, self.x[rows]), torch.from_numpy(self.chosen[rows]).to(ops.device)
        norm = Norm(on(ops, self.norm), 1e-5)
        ops.add_experts(x, x, norm, self.mlp, chosen, on(ops, self.weights[rows]))
        return x


@every_backend
@pytest.mark.parametrize("mlp", MLPS)
def test_experts(name, mlp):
    experts = Experts(backend(name), mlp)
    expected = experts.x.copy()
    for (token, rank), expert in np.ndenumerate(experts.chosen):
        (gate, up, down), biases = (
            [one[expert] for one in both] for both in (experts.matrices, experts.biases)
        )
        x = normalised(experts.x[token], experts.norm)
        inner = activated(Activation.CLAMPED, gate @ x + biases[0], up @ x + biases[1])
        expected[token] += experts.weights[token, rank] * (down @ inner + biases[2])
    for rows in (slice(None), slice(2)):
        assert_close(experts.run(rows), expected[rows], rounding(experts.ops, experts.tolerance))


@every_backend
def test_experts_without_a_gate_or_a_norm_add_to_other_rows(name):
    experts = Experts(backend(name), "floats")
    ops, expected = experts.ops, np.ones_like(experts.x)
    (_, up, down), (_, up_bias, down_bias) = experts.matrices, experts.biases
    for (token, rank), expert in np.ndenumerate(experts.chosen):
        inner = activated(Activation.RELU_SQUARED, None, up[expert] @ experts.x[token] + up_bias[expert])
        expected[token] += experts.weights[token, rank] * (down[expert] @ inner + down_bias[expert])
    mlp = replace(experts.mlp, gate=None, activation=Activation.RELU_SQUARED)
    residual, chosen = on(ops, np.ones_like(experts.x)), torch.from_numpy(experts.chosen).to(ops.device)
    ops.add_experts(residual, on(ops, experts.x), None, mlp, chosen, on(ops, experts.weights))
    assert_close(residual, expected, rounding(ops, experts.tolerance))


@every_instruction_set
@pytest.mark.parametrize("mlp", MLPS)
def test_experts_give_the_same_bits_in_any_batch_on_any_threads(name, mlp):
    experts = Experts(backend(name), mlp)
    whole = experts.run(slice(None))
    for size in (1, 2, 7, 20):
        experts.ops.use_threads(1 + size % 3)
        parts = [experts.run(slice(start, start + size)) for start in range(0, TOKENS, size)]
        assert torch.equal(torch.cat(parts), whole)


@every_backend
@pytest.mark.parametrize("kind,tolerance", [(Type.F16, 2e-6), (Type.Q5_0, 0.02)])
def test_each_head_meets_its_own_matrix(name, kind, tolerance):
    ops, rng = backend(name), np.random.default_rng(2)
    stack, weights = matrix(ops, kind, (5, 72, 96), rng)
    x = rng.standard_normal((11, 5, 96))
    whole = ops.project_heads(on(ops, x), stack).clone()
    assert_close(whole, np.einsum("thd,hrd->thr", x, weights).reshape(11, -1), rounding(ops, tolerance))
    ops.use_threads(2)
    parts = [ops.project_heads(some, stack).clone() for some in on(ops, x).split(3)]
    assert_close(torch.cat(parts), whole.cpu().numpy(), 0 if ops.name == "native" else rounding(ops, 1e-5))


@pytest.mark.parametrize("name", [NATIVE[0], "triton"])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("biased", [False, True])
def test_routing_agrees_with_the_reference(name, routing, biased):
    def route(ops):
        rng = np.random.default_rng(3)
        logits = on(ops, 2 * rng.standard_normal((5 if name == "triton" else 200, routing.experts)))
        bias = on(ops, rng.uniform(-0.3, 0.3, routing.experts)) if biased else None
        return ops.route(logits, routing, bias)

    (chosen, weights), expected = route(backend(name)), route(backend("cpu"))
    assert torch.equal(chosen.cpu(), expected[0])
    assert_close(weights, expected[1].numpy(), 1e-6)


@every_backend
def test_routing_may_read_some_columns_of_wider_rows(name):
    ops, rng = backend(name), np.random.default_rng(3)
    logits = rng.standard_normal((6, 11))
    chosen, weights = ops.route(on(ops, logits)[:, 2:10], ExpertRouting(8, 3), None)
    best = np.argsort(-logits[:, 2:10])[:, :3]
    shares = np.exp(np.take_along_axis(logits[:, 2:10], best, 1))
    assert chosen.tolist() == best.tolist()
    assert_close(weights, shares / shares.sum(1, keepdims=True), 1e-6)


@every_backend
def test_ties_go_to_the_lower_index_and_nan_is_not_hidden(name):
    ops, routing = backend(name), ExpertRouting(8, 3, ExpertScoring.SIGMOID, groups=4, groups_used=2)
    logits = [[0] * 8, [0, 0, 0, 1, 0, 1, 0, 1], [np.nan] * 8, [1, 1, 1, 1, 1, 1, np.nan, 0]]
    chosen, weights = ops.route(on(ops, logits), routing, None)
    assert chosen[:2].tolist() == [[0, 1, 2], [3, 5, 2]]
    assert chosen.min() >= 0 and chosen.max() < 8
    assert weights.isfinite().all(1).tolist() == [True, True, False, False]


@every_instruction_set
def test_bad_indices_and_shapes_never_reach_the_kernels(name):
    ops = backend(name)
    experts, (stack, _) = Experts(ops, "floats"), matrix(ops, Type.F32, (2, 12, 32), np.random.default_rng(4))
    experts.chosen[0, 0], experts.chosen[1, 2] = EXPERTS, -1
    for call, message in [
        (lambda: experts.run([0]), "no such expert"),
        (lambda: experts.run([1]), "no such expert"),
        (lambda: ops.project_heads(torch.zeros(1, 5, 32), stack), "of one size"),
        (lambda: ops.route(torch.zeros(1, 4), ExpertRouting(4, 5), None), "too few experts"),
        (lambda: ops.route(torch.zeros(1, 4), ExpertRouting(4, 3, groups=2), None), "too few experts"),
        (lambda: ops.route(torch.zeros(1, 4), ExpertRouting(4, 1, groups=3), None), "do not divide"),
        (lambda: ops.route(torch.zeros(1, 4), ExpertRouting(4, 1), torch.zeros(3)), "bias does not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
