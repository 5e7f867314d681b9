"""Recovers what dropout keeps."""

import torch

import attnkit


def kept_on_the_cpu(q, k, **dropout):
    """[batch, heads, Sq, Sk] booleans for a call with these shapes, on the device of q.

    With equal scores and the identity as values, the output is the matrix of kept weights.
    """
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    values = torch.eye(k_len)[:, None].expand(batch, k_len, 1, k_len)
    queries, keys = torch.zeros(batch, q_len, heads, 1), torch.zeros(batch, k_len, 1, 1)
    weights = attnkit.attention(queries, keys, values, **dropout)
    return (weights != 0).transpose(1, 2).to(q.device)
