"""Predictions that need more than one set of weights: prototypes, neighbours or a mixture of models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.func import functional_call

from plfed.client import ClientModule
from plfed.core.weights import Weights
from plfed.training.module.heads import HeadWatcher, head_layers
from plfed.utils.internals import tree_map_only

PREFIX = "prediction_rule/"
_ATTACHED = "_prediction_rule"


class ModelPass(NamedTuple):
    """What a client's model made of a batch of inputs.

    Attributes:
        features: The head's input, ``[size, D]``.
        logits: The head's output, ``[size, classes]``.
        rerun: ``rerun(tensors)`` gives the logits of the same inputs with other tensors, named as by ``Weights.named``.
    """

    features: Tensor
    logits: Tensor
    rerun: Callable[[Mapping[str, Tensor]], Tensor]


class PredictionRule(ABC):
    """One client's way from its model's pass to the logits that it predicts with. They replace the head's output.

    A subclass is a dataclass whose fields are tensors, numbers or dicts of tensors. They travel in the client's state
    dict, under the name of the class.

    Attributes:
        holds_samples: Whether the fields hold single samples, or their features. They are exported only on request.
    """

    holds_samples: ClassVar[bool] = False
    _known: ClassVar[dict[str, type[PredictionRule]]] = {}

    def __init_subclass__(cls) -> None:
        PredictionRule._known[cls.__name__] = cls

    @abstractmethod
    def __call__(self, seen: ModelPass) -> Tensor:
        """Logits, or log-probabilities, of the shape of ``seen.logits``."""

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for field, value in vars(self).items():
            named = {f"{field}/{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {field: value}
            for key, entry in named.items():
                tensor = torch.as_tensor(entry, dtype=torch.float64 if isinstance(entry, float) else None)
                state[f"{PREFIX}{type(self).__name__}/{key}"] = tensor.to("cpu", copy=True)
        return state


class RuledWeights(Weights):
    """A cohort's weights, with the :class:`PredictionRule` that each client predicts by."""

    __slots__ = ("rules",)

    def __init__(self, weights: Weights, rules: Sequence[PredictionRule]) -> None:
        super().__init__(weights.part, weights.params, weights.buffers)
        if weights.params.shape[:-1] != (len(rules),):
            raise ValueError(f"Got {len(rules)} rules for weights of shape {list(self.params.shape)}. Give one a row.")
        self.rules = list(rules)


def rule_of(weights: Weights, row: int) -> PredictionRule | None:
    return weights.rules[row] if isinstance(weights, RuledWeights) else None


def holds_rule(state: Mapping[str, Any]) -> bool:
    return any(key.startswith(PREFIX) for key in state)


def holds_samples(state: Mapping[str, Any]) -> bool:
    return any(PredictionRule._known[key.split("/")[1]].holds_samples for key in state if key.startswith(PREFIX))


@contextmanager
def predicting_by(rule: PredictionRule | None, module: ClientModule) -> Iterator[None]:
    """Within the block, whatever calls the module's head gets the rule's logits."""
    if rule is None:
        yield
        return
    with _RuleHooks(rule, module) as hooks:
        yield
    if not hooks.watcher.calls:
        raise ValueError(
            f"{type(rule).__name__} replaces the head's output, but the step of {type(module).__name__} never called "
            "the head. Call it as `self.head(features)`."
        )


def load_client_state(module: ClientModule, state: Mapping[str, Tensor]) -> ClientModule:
    """Load a client's state dict into ``module``, which then predicts by the client's rule, if it has one.

    Args:
        module: An instance of the run's model.
        state: From ``trainer.client_state_dict``, or an exported file.
    """
    module.load_state_dict({key: value for key, value in state.items() if not key.startswith(PREFIX)})
    if earlier := vars(module).pop(_ATTACHED, None):
        earlier.close()
    if holds_rule(state):
        vars(module)[_ATTACHED] = _RuleHooks(_read_rule(state), module)
    return module


def _read_rule(state: Mapping[str, Tensor]) -> PredictionRule:
    fields: dict[str, Any] = {}
    for key, tensor in state.items():
        if key.startswith(PREFIX):
            _, name, field, *entry = key.split("/", 3)
            if entry:
                fields.setdefault(field, {})[entry[0]] = tensor
            else:
                fields[field] = tensor if tensor.dim() else tensor.item()
    if name not in PredictionRule._known:
        raise ValueError(f"This model predicts by the rule {name}. Import the module that defines it, and load again.")
    return PredictionRule._known[name](**fields)


class _RuleHooks(ExitStack):
    """Puts a rule in force on a module, until it is closed."""

    def __init__(self, rule: PredictionRule, module: ClientModule) -> None:
        super().__init__()
        self._rule, self._rerunning = rule, False
        self._call: tuple[Any, Any] | None = None
        # A wrapped network may be called by its own steps, so it is the one whose inputs are noted.
        head = head_layers(module)[-1]
        self._root: nn.Module = next((b for b in module.parts()["body"] if head in b.modules()), module)
        paths = {id(t): path for path, t in (*self._root.named_parameters(), *self._root.named_buffers())}
        self._paths = {key: paths[id(t)] for key, t in module.state_dict(keep_vars=True).items() if id(t) in paths}
        self.watcher = self.enter_context(HeadWatcher(module, self._apply))
        self.enter_context(self._root.register_forward_pre_hook(self._note, with_kwargs=True))

    def _note(self, root: nn.Module, arguments: Any, keywords: Any) -> None:
        self._call = arguments, keywords

    def _apply(self, features: Any, logits: Tensor) -> Tensor:
        if self._rerunning:
            return logits
        dtype = torch.promote_types(logits.dtype, torch.float32)

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(logits.device, dtype if tensor.is_floating_point() else None)

        rule = type(self._rule)(**tree_map_only(Tensor, place, vars(self._rule)))
        features = place(features.flatten(1)) if isinstance(features, Tensor) else logits.new_empty(len(logits), 0)
        kind = logits.device.type
        self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        try:
            with torch.autocast(kind, enabled=False):
                return rule(ModelPass(features, place(logits), lambda tensors: place(self._rerun(tensors))))
        finally:
            self._call = self.watcher.features = self.watcher.logits = None

    def _rerun(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if self._call is None:
            raise ValueError(
                f"{type(self._rule).__name__} runs the model again with other weights, but the step of "
                f"{type(self._root).__name__} does not go through `forward`. Call the model as `self(inputs)`."
            )
        with patch.object(self, "_rerunning", True), self._autocast:
            functional_call(self._root, {self._paths[key]: t for key, t in tensors.items()}, *self._call)
        return self.watcher.logits
