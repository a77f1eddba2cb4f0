"""The ops on a residual of several streams, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from layerline_shard.backends.interface import Norm, StreamMixing


class ReferenceStreamOps:
    """The part of `ReferenceBackend` that connections use."""

    def mixing_weights(self, logits: Tensor, mixing: StreamMixing) -> Tensor:
        count, epsilon = mixing.streams, mixing.epsilon
        edges = [count, 2 * count]
        kinds = zip(
            logits.tensor_split(edges, 1), mixing.scales, mixing.bias.tensor_split(edges), strict=False
        )
        read, *others = (part * scale + bias for part, scale, bias in kinds)
        read = torch.sigmoid(read) + epsilon
        if not others:
            return read
        shares, matrix = others
        matrix = matrix.unflatten(1, (count, count)).softmax(2) + epsilon
        for axis in [1] + [2, 1] * (mixing.iterations - 1):
            matrix /= matrix.sum(axis, keepdim=True) + epsilon
        return torch.cat([read, 2 * shares.sigmoid(), matrix.flatten(1)], dim=1)

    def score_streams(self, streams: Tensor, query: Norm) -> Tensor:
        return (functional.rms_norm(streams, streams.shape[2:], None, query.epsilon) @ query.weight).softmax(
            1
        )

    def gate_streams(self, streams: Tensor, keys: Tensor, norm: Norm) -> Tensor:
        streams, keys = (functional.rms_norm(x, x.shape[2:], None, norm.epsilon) for x in (streams, keys))
        scores = (streams * keys * norm.weight.view(streams.shape[1:])).sum(2)
        return scores.abs().clamp(min=1e-6).sqrt().copysign(scores).sigmoid()

    def sum_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        return (weights[:, None] @ streams)[:, 0]

    def update_streams(self, streams: Tensor, output: Tensor, shares: Tensor, mixing: Tensor | None) -> None:
        if mixing is not None:
            streams.copy_(mixing.unflatten(1, (streams.shape[1], -1)).mT @ streams)
        streams.addcmul_(shares[..., None], output[:, None])
