"""LSTMs, GRUs and plain recurrent layers, with each step's products batched over the clients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plfed.training.batching.layers import affine
from plfed.training.batching.randomness import dropout_mask
from plfed.training.batching.stack import Stack
from plfed.utils.internals import outside_vmap

States = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, States], States]
"""The next states, from the input's term, the sum that holds the hidden state's term, and the last states."""


def _lstm(_: Tensor, gates: Tensor, states: States) -> States:
    keep, forget, update, show = gates.chunk(4, -1)
    memory = torch.addcmul(forget.sigmoid() * states[1], keep.sigmoid(), update.contiguous().tanh())
    return show.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, remembered: Tensor, states: States) -> States:
    width = states[0].shape[-1]
    (gates, new), (own_gates, own_new) = given.split(2 * width, -1), remembered.split(2 * width, -1)
    reset, keep = (gates + own_gates).sigmoid().chunk(2, -1)
    candidate = torch.addcmul(new, reset, own_new).tanh()
    return (torch.addcmul(candidate, keep, states[0] - candidate),)


CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda _, total, states: (total.tanh(),),
    torch.rnn_relu: lambda _, total, states: (total.relu(),),
}


def recurrent(cell: Cell, stack: Stack, input: Tensor, hx: Any, params: Any, has_biases: Any, *options: Any) -> States:
    """The arguments and results are those of ``torch.lstm``, which ``nn.LSTM`` calls."""
    if not isinstance(has_biases, bool):
        raise RuntimeError("it packs its sequences")
    layers, p, training, bidirectional, batch_first = options
    each, directions = 4 if has_biases else 2, 1 + bidirectional
    if len(params) != each * directions * layers:
        raise RuntimeError("it has an LSTM with `proj_size`")
    sequence, weights = stack.rows(input), [stack.rows(param) for param in params]
    initial = [stack.rows(state) for state in ([hx] if isinstance(hx, Tensor) else hx)]
    with outside_vmap():
        sequence, finals = sequence.transpose(1, 2) if batch_first else sequence, []
        for layer in range(layers):
            if layer and p and training:
                sequence = sequence * dropout_mask(stack, sequence, p)
            outputs = []
            for i in range(layer * directions, (layer + 1) * directions):
                states = tuple(state[:, i] for state in initial)
                output, states = _run(cell, sequence, states, weights[i * each : (i + 1) * each], i % directions == 1)
                outputs.append(output)
                finals.append(states)
            sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
        results = sequence.transpose(1, 2) if batch_first else sequence, *(torch.stack(s, 1) for s in zip(*finals))  # noqa: B905
    return tuple(map(stack.each, results))


def _run(
    cell: Cell, sequence: Tensor, states: States, weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, States]:
    """One layer in one direction, on ``[clients, time, samples, features]``."""
    (input_weight, hidden_weight, *biases), shape = weights, sequence.shape[:3]
    is_gru, read = cell is _gru, list[Tensor]()
    bias = (biases[0] if is_gru else biases[0] + biases[1]) if biases else None
    given = base = affine(sequence.flatten(1, 2), input_weight, bias).view(*shape, -1)
    if is_gru:
        base = biases[1][:, None, None].to(given.dtype).expand_as(given) if biases else torch.zeros_like(given)
    matrix, times = hidden_weight.detach().mT.contiguous(), range(shape[1])
    bases = _HiddenWeight.apply(base, hidden_weight, read, reverse).unbind(1)
    terms, outputs = given.unbind(1) if is_gru else bases, []
    for time in reversed(times) if reverse else times:
        read.append(states[0].detach())
        states = cell(terms[time], torch.baddbmm(bases[time], states[0], matrix), states)
        outputs.append(states[0])
    return torch.stack(outputs[::-1] if reverse else outputs, 1), states


class _HiddenWeight(torch.autograd.Function):
    """Passes on what the hidden state's term is added to, and so gets that term's gradient for all times at once.

    The hidden weight's gradient is then one product with the states that were ``read``, rather than one for each time.
    """

    @staticmethod
    def forward(ctx: Any, base: Tensor, weight: Tensor, read: list[Tensor], reverse: bool) -> Tensor:
        ctx.read, ctx.reverse = read, reverse
        return base.view_as(base)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return gradient, None, None, None
        read = torch.stack(ctx.read[::-1] if ctx.reverse else ctx.read, 1).to(gradient.dtype)
        return gradient, gradient.flatten(1, 2).mT @ read.flatten(1, 2), None, None
