"""What a hyper-connection means, in plain float32 torch."""

import torch
from torch.nn import functional

from tscompile.ir.streams import HyperConnection


def hyper_connection(op: HyperConnection, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    (y, projection, scales, biases, *earlier), count = inputs, op.streams
    streams = y[:, None].expand(-1, count, -1)
    if earlier[1:]:
        old, gates = (part.reshape(len(y), -1, width) for part, width in zip(earlier, (y.shape[1], count), strict=True))
        streams = gates[:, 0, :, None] * streams + gates[:, 1:].mT @ old
    elif earlier:
        streams = streams + earlier[0].reshape(streams.shape)
    normed = functional.rms_norm(streams.flatten(1), projection.shape[1:], eps=op.norm_epsilon)
    logits = (normed @ projection.T * scales + biases).view(len(y), -1, count)
    x = ((logits[:, 0, :, None].sigmoid() + op.epsilon) * streams).sum(1)
    if op.last:
        return (x, streams.flatten(1))[: 1 + op.kept]
    matrix = logits[:, 2:].softmax(2) + op.epsilon
    for axis in [1, *[2, 1] * (op.iterations - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + op.epsilon)
    return x, streams.flatten(1), torch.cat([2 * logits[:, 1].sigmoid(), matrix.flatten(1)], 1)
