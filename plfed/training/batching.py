"""Rules by which linear layers, embeddings, attention, random draws and recurrent layers run under ``vmap``."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plfed.training.optimization.steppers import Gradient, Outer, as_tensor
from plfed.utils import internals
from plfed.utils.devices import is_host, seed_device
from plfed.utils.internals import is_stacked, outside_vmap, tree_flatten, tree_map_only, vmap_level

_ORDERED_BY_MEMORY = ("rand_like", "randn_like", "randint_like", "normal_", "uniform_", "bernoulli_", "bernoulli")
_ASK_FOR_FORM = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad")
_MULTI_HEAD_ATTENTION = internals.seen_through(F.multi_head_attention_forward)
_NEEDS_FLOAT32 = {
    *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "softmax", "log_softmax"),
    *("logsumexp", "softplus", "layer_norm", "group_norm", "norm", "cosine_similarity"),
}

States = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, States], States]
"""The next states, from the input's term, the sum that holds the hidden state's term, and the last states."""


class Grouped(NamedTuple):
    """Where the rows of a pass are samples of a few clients, those clients' linear weights, which are not copied.

    Attributes:
        matrices: The weights by name, a row a client. The module gets stand-ins that only a linear layer may use.
        slots: Each sample's place in a table with ``width`` places for each client.
    """

    matrices: Mapping[str, Tensor]
    slots: Tensor
    width: int

    def spread(self, rows: Tensor, clients: int) -> Tensor:
        """``rows`` in that table, which is filled with zeros."""
        return rows.new_zeros(clients * self.width, *rows.shape[1:]).index_copy(0, self.slots, rows)


class Stack:
    """One pass of some clients under ``vmap``. ``seeds`` gives a seed for each, if the pass may draw numbers.

    A linear layer whose weight is *watched* hides that weight from autograd, so that its gradient is never written
    out. Differentiate with respect to :attr:`outputs` too, and pass the result to :meth:`complete`.
    """

    def __init__(self, device: torch.device, seeds: Callable[[], Sequence[int]] | None = None) -> None:
        self.size = self.level = 0
        self._device, self._find_seeds, self._device_states = device, seeds, dict[int, Tensor]()
        self.watched: dict[int, str] = {}
        self.grouped: Grouped | None = None
        self.outputs: dict[str, Any] = {}
        self._calls: dict[str, tuple[str, Tensor]] = {}

    def rows(self, tensor: Tensor) -> Tensor:
        """One client's ``tensor``, as the module sees it, as a plain tensor with a row for each client."""
        return internals.remove_client_dimension(tensor, self.level, self.size)

    def each(self, rows: Tensor) -> Tensor:
        """Undo :meth:`rows`."""
        return internals.add_client_dimension(rows, self.level)

    @cached_property
    def _seeds(self) -> Sequence[int]:
        if self._find_seeds is None:
            raise RuntimeError("it draws random numbers")
        return self._find_seeds()

    @cached_property
    def generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self._seeds]

    def draw(self, function: Callable[[int], Any]) -> list[Any]:
        """``function(row)`` for each client, outside ``vmap``, with torch's generators standing where its own do."""
        results, backend = [], None if is_host(self._device) else torch.get_device_module(self._device)
        for row, generator in enumerate(self.generators):
            if backend is not None and row in self._device_states:
                backend.set_rng_state(self._device_states[row], self._device)
            elif backend is not None:
                seed_device(self._device, self._seeds[row])
            torch.set_rng_state(generator.get_state())
            results.append(function(row))
            generator.set_state(torch.get_rng_state())
            if backend is not None:
                self._device_states[row] = backend.get_rng_state(self._device)
        return results

    def note(self, name: str, inputs: Tensor, output: Tensor) -> None:
        call = f"{name} call {len(self._calls)}"
        self._calls[call], self.outputs[call] = (name, inputs.detach()), get_gradient_edge(output)

    def complete(self, found: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Gradient]:
        """The gradients by parameter, with each noted call's share added to any that autograd found."""
        gradients: dict[str, Gradient] = {name: value for name, value in found.items() if name not in self._calls}
        for call, (name, inputs) in self._calls.items():
            if call in found:
                share = Outer(found[call].to(dtype).contiguous(), inputs.to(dtype))
                gradients[name] = as_tensor(gradients[name]) + as_tensor(share) if name in gradients else share
        return gradients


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


def embedding(stack: Stack, input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """``vmap`` joins the clients' tables, so it pads only the first, and lets a token past the end read the next."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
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


def dropout(stack: Stack, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return input
    rows = stack.rows(input)
    with outside_vmap():
        mask = dropout_mask(stack, rows, p)
    return input.mul_(stack.each(mask)) if inplace else input * stack.each(mask)


def dropout_mask(stack: Stack, rows: Tensor, p: float) -> Tensor:
    """What dropout multiplies ``rows`` by. Each client's lies in memory as its row does, which may order the draws."""
    one = torch.ones_like(rows[0], requires_grad=False)
    if not is_host(rows.device) or not 0 < p < 1:
        return torch.stack(stack.draw(lambda _: F.dropout(one, p)))
    masks = one.new_empty_strided(rows.shape, (one.numel(), *one.stride()))
    for mask, generator in zip(masks.unbind(), stack.generators, strict=True):
        mask.bernoulli_(1 - p, generator=generator)
    return masks.div_(1 - p)


def client_by_client(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule that calls a random ``function`` for each client, and leaves the rest of the step batched."""

    def rule(stack: Stack, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("training") is False:
            return function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        rows = {i: stack.rows(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_stacked(leaf)}
        in_place = function.__name__.endswith("_") or kwargs.get("inplace")
        if "generator" in kwargs or (in_place and 0 not in rows):
            raise RuntimeError(f"it draws random numbers with `{function.__name__}`")
        if function.__name__ in _ORDERED_BY_MEMORY and not all(own[0].is_contiguous() for own in rows.values()):
            raise RuntimeError(f"it draws random numbers with `{function.__name__}`, in the shape of a strided tensor")

        def call(row: int) -> Tensor:
            own, named = structure.unflatten([rows[i][row] if i in rows else leaf for i, leaf in enumerate(leaves)])
            return function(*own, **named)

        with outside_vmap():
            results = stack.draw(call)
            return args[0] if in_place else stack.each(torch.stack(results))

    return rule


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


CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda _, total, states: (total.tanh(),),
    torch.rnn_relu: lambda _, total, states: (total.relu(),),
}
RANDOM_FUNCTIONS = (
    *(F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
)
RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    F.dropout: dropout,
    F.scaled_dot_product_attention: attention,
    **{function: partial(recurrent, cell) for function, cell in CELLS.items()},
    **{function: client_by_client(function) for function in RANDOM_FUNCTIONS},
}


class BatchingRules(TorchFunctionMode):
    """Applies :data:`RULES` to the calls of a ``vmap`` that is entered right inside it.

    Attributes:
        error: What a call has raised, even if the module went on to catch it.
    """

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._stack = stack
        self.error: Exception | None = None
        stack.level = vmap_level() + 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stack, kwargs = self._stack, kwargs or {}
        try:
            if stack.grouped is not None and func is not F.linear:
                self._refuse_stand_ins(func, stack.grouped, (*args, *kwargs.values()))
            if (rule := RULES.get(func)) is not None:
                if vmap_level() != stack.level:
                    raise RuntimeError("it uses `torch.func` itself")
                stack.size = stack.size or internals.vmap_size()
                return rule(stack, *args, **kwargs)
            if func is F.multi_head_attention_forward:  # It is made of calls that have rules.
                with self:
                    return _MULTI_HEAD_ATTENTION(*args, **kwargs)
            return func(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise

    def _refuse_stand_ins(self, func: Any, grouped: Grouped, given: Sequence[Any]) -> None:
        leaves = (leaf for own in given for leaf in (own if isinstance(own, list | tuple) else (own,)))
        name, watched = getattr(getattr(func, "__self__", func), "__name__", ""), self._stack.watched
        if name not in _ASK_FOR_FORM and any(watched.get(id(leaf)) in grouped.matrices for leaf in leaves):
            raise RuntimeError("it uses a linear layer's weight elsewhere too")


class PromoteLosses(TorchFunctionMode):
    """Runs losses and their like in float32. Autocast would, but ``vmap`` takes them apart before it sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NEEDS_FLOAT32 or name.endswith("_loss"):
            args = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
        return func(*args, **(kwargs or {}))
