"""The table of batching rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plfed.training.batching.layers import attention, embedding, linear
from plfed.training.batching.randomness import RANDOM_FUNCTIONS, client_by_client, dropout
from plfed.training.batching.recurrent import CELLS, recurrent
from plfed.training.batching.stack import Stack
from plfed.utils.internals import seen_through, vmap_level, vmap_size

RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    F.dropout: dropout,
    F.scaled_dot_product_attention: attention,
    **{function: partial(recurrent, cell) for function, cell in CELLS.items()},
    **{function: client_by_client(function) for function in RANDOM_FUNCTIONS},
}
_ASK_FOR_FORM = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad")
_MULTI_HEAD_ATTENTION = seen_through(F.multi_head_attention_forward)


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
        try:
            return self._call(func, args, kwargs)
        except Exception as error:
            self.error = error
            raise

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._stack.grouped is not None and func is not F.linear:
            self._refuse_stand_ins(func, args, kwargs)
        if (rule := RULES.get(func)) is not None:
            if vmap_level() != self._stack.level:
                raise RuntimeError("it uses `torch.func` itself")
            self._stack.size = self._stack.size or vmap_size()
            return rule(self._stack, *args, **(kwargs or {}))
        if func is F.multi_head_attention_forward:  # It is made of calls that have rules.
            with self:
                return _MULTI_HEAD_ATTENTION(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _refuse_stand_ins(self, func: Any, args: Any, kwargs: Any) -> None:
        watched, given = self._stack.watched, (*args, *(kwargs or {}).values())
        leaves = (leaf for own in given for leaf in (own if isinstance(own, list | tuple) else (own,)))
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name not in _ASK_FOR_FORM and any(watched.get(id(leaf)) in self._stack.grouped.matrices for leaf in leaves):  # type: ignore[union-attr]
            raise RuntimeError("it uses a linear layer's weight elsewhere too")
