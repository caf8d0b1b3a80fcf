"""Linear layers, embeddings and attention."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.training.batching.randomness import dropout
from plfed.training.batching.stack import Grouped, Stack
from plfed.utils.internals import is_stacked, outside_vmap


def linear(stack: Stack, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not is_stacked(weight) or weight.dim() != 2:
        return F.linear(input, weight, bias)
    name, inputs, matrix = stack.watched.get(id(weight)), stack.rows(input), stack.rows(weight)
    shift = None if bias is None else stack.rows(bias)
    with outside_vmap():
        rows = inputs.reshape(stack.size, -1, inputs.shape[-1])
        hidden = name is not None and (rows.requires_grad or (shift is not None and shift.requires_grad))
        if name is not None and stack.grouped is not None and name in stack.grouped.matrices:
            hidden, output = matrix.requires_grad, _by_group(stack.grouped, name, rows, shift)
            output = output if output.requires_grad or not hidden else output.requires_grad_().clone()
        else:
            output = affine(rows, matrix.detach() if hidden else matrix, shift)
        if name is not None and hidden and output.requires_grad:
            stack.note(name, rows, output)
        if shift is not None:  # Under autocast, `vmap` cannot mix 16-bit values with the next layer's weights.
            output = output.to(shift.dtype)
        return stack.each(output.view(*inputs.shape[:-1], -1))


def _by_group(grouped: Grouped, name: str, rows: Tensor, bias: Tensor | None) -> Tensor:
    matrices = grouped.matrices[name]
    table = grouped.spread(rows, len(matrices))
    output = torch.bmm(table.view(len(matrices), -1, rows.shape[2]), matrices.mT).view(*table.shape[:2], -1)
    output = output.index_select(0, grouped.slots)
    return output if bias is None else output + bias.unsqueeze(1)


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``[clients, n, in]`` through each client's own ``[out, in]`` weight."""
    return torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)


def embedding(
    stack: Stack,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """``vmap`` joins the clients' tables, so it pads only the first, and lets a token past the end read the next."""
    if max_norm is not None or scale_grad_by_freq:
        raise RuntimeError("it has an embedding with `max_norm` or `scale_grad_by_freq`")
    if not is_stacked(weight):
        return F.embedding(input, weight)
    tokens, tables = stack.rows(input), stack.rows(weight)
    with outside_vmap():
        index = tokens.reshape(stack.size, -1, 1).long()
        vectors = tables.gather(1, index.expand(-1, -1, tables.shape[2]))
        if padding_idx is not None and vectors.requires_grad:
            counts = index != padding_idx % tables.shape[1]
            vectors.register_hook(lambda gradient: gradient * counts)
        return stack.each(vectors.view(*tokens.shape, -1))


def attention(
    stack: Stack,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """``softmax(Q Kᵀ / √d + mask) V``. As in torch, a query that may see nothing gives zeros."""
    scores = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return dropout(stack, scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(scores.dtype)
    blind = (attn_mask == -math.inf).all(-1, keepdim=True)
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    return dropout(stack, weights, dropout_p) @ value
