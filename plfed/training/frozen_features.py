"""What a frozen body makes of each client's samples, computed once for a whole run."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed.client import is_lightning_module, overrides
from plfed.data.clients import tensor_rows
from plfed.training.loader import BatchLoader, BatchStream, Samples, TensorSamples
from plfed.training.module.binding import BoundModule
from plfed.training.module.stand_in import TRAINING_HOOKS
from plfed.training.selection import ExecutorSelector
from plfed.utils.devices import rounding_slack, total_memory
from plfed.utils.internals import has_hooks, tree_map, version_of
from plfed.utils.seeding import rng_state

MEMORY_SHARE = 1 / 8  # Of the device's memory. Clients whose features do not fit have them computed at each visit.


class _NotConstant(Exception):
    """The head's input is not one tensor that depends on its sample alone."""


class FrozenFeatures:
    """The head's inputs by client, for a model whose output is its head's and whose body never changes.

    Every batch is checked as it is computed: nothing may draw a random number or keep state on the way to the head.
    """

    def __init__(self, model: BoundModule, loader: BatchLoader, selector: ExecutorSelector) -> None:
        self._model, self._loader, self._selector = model, loader, selector
        self._kept: dict[int, list[Tensor]] = {}
        self._settings: list[Any] = []
        self._checked, self._is_samplewise = 0, False
        self.room = MEMORY_SHARE * total_memory(model.device)
        module, body = model.module, model.layout.whole.resolve("body")
        self.applies = (
            (not body and bool(body.names) and len(module.parts()["head"]) == 1)
            and (selector.requested != "loop" and loader.data.collate_fn is None and not loader.has_hooks)
            and not model.hooks.among(TRAINING_HOOKS)
            and module.forward.__module__.startswith("plfed.")
            and not any(is_lightning_module(layer) for layer in module.modules() if layer is not module)
        )

    def __call__(self, samples: Samples, step: str) -> TensorSamples | None:
        """``samples``, un-augmented, as ``(features, target)``; or ``None`` if ``step`` has to run the body itself."""
        if not self.applies or self._model.keeps_state or samples.holds_features:
            return None
        if overrides(self._model.module, step) or has_hooks(self._model.module):
            return None
        if not all(id(dataset) in self._is_training and _is_constant(dataset) for dataset in samples.datasets):
            return None
        self._forget_if_changed()
        stage = self._model.context.stage
        try:
            clients = [self._kept.get(id(dataset)) or self._compute(dataset) for dataset in samples.datasets]
            if len({tuple(column.shape[1:] for column in own) for own in clients}) > 1:
                raise _NotConstant
        except _NotConstant:
            self.applies, self._kept = False, {}
            return None
        finally:
            self._model.context.stage = stage
        return TensorSamples([torch.cat(own) for own in zip(*clients, strict=True)], None, samples.sizes, tuple)

    def serve(self, batches: BatchStream) -> None:
        """Put features in place of samples, unless the whole run reads fewer samples than the clients have."""
        trainer, read = self._model.trainer, sum(len(batch) * batch.size for batch in batches.remaining())
        pays = trainer.steps_in(trainer.max_rounds or 1, read) >= sum(batches.samples.sizes)
        if pays and self._loader.data.augment is None:
            batches.samples = self(batches.samples, "training_step") or batches.samples

    @cached_property
    def _is_training(self) -> dict[int, bool]:
        """By the identity of each dataset that lasts as long as the run."""
        clients = self._loader.data.clients
        found = {id(dataset): False for split in (clients.val, clients.test) for dataset in split.values()}
        return found | {id(dataset): True for dataset in clients.train.values()}

    def _forget_if_changed(self) -> None:
        """Between rounds, a callback may have changed the body."""
        if self._checked == self._model.attachments:
            return
        layers, constants = list(self._model.module.modules()), self._model.layout.constants.values()
        attributes = (value for layer in layers for name, value in vars(layer).items() if name != "training")
        settings: list[Any] = [*map(version_of, constants), *map(has_hooks, layers)]
        settings += (value for value in attributes if isinstance(value, int | float | str))
        if settings != self._settings:
            self.room += sum(column.nbytes for own in self._kept.values() for column in own)
            self._kept = {}
        self._checked, self._settings = self._model.attachments, settings

    def _compute(self, dataset: Any) -> list[Tensor]:
        model, chunks = self._model, []
        rehearsal = model.rehearsal() if model.has_own_code else nullcontext()
        with model.evaluating(model.layout.initial.clone()) as run, rehearsal as before:
            if self._is_training[id(dataset)]:
                model.train(model.layout.whole.resolve("body"))  # The head's result is not used.
            for _, data in self._loader.samples([dataset]).in_order(slice(0, 1), self._selector.inference_batch_size):
                inputs, target = model.module.split_batch(self._selector.loop.arrange(data))
                chunks.append((features := run(self._features, inputs), target))
                if not isinstance(target, Tensor) or features.shape[:1] != target.shape[:1]:
                    raise _NotConstant
                if features[0].nbytes * len(dataset) > MEMORY_SHARE**2 * total_memory(model.device):
                    raise _NotConstant
                if not self._is_samplewise and len(features) > 1:
                    self._check_samplewise(run(self._features, tree_map(lambda leaf: leaf[:1], inputs)), features[:1])
            if before is not None and before.changes():
                raise _NotConstant
        if len({(features.shape[1:], target.shape[1:]) for features, target in chunks}) > 1:
            raise _NotConstant
        columns = [self._loader.cast(torch.cat(own)).contiguous() for own in zip(*chunks, strict=True)]
        if (size := sum(column.nbytes for column in columns)) <= self.room:
            self._kept[id(dataset)], self.room = columns, self.room - size
        return columns

    def _features(self, inputs: Any) -> Tensor:
        """The head's input. The model's output must be the head's, untouched."""
        module, device = self._model.module, self._model.device
        (head,), before = module.parts()["head"], rng_state(device)
        seen: list[Any] = []

        def note_input(layer: Any, arguments: Any, named: Any) -> None:
            if named or len(arguments) != 1 or not isinstance(arguments[0], Tensor) or rng_state(device) != before:
                raise _NotConstant
            seen.append(arguments[0].clone())

        def note_output(layer: Any, arguments: Any, output: Any) -> None:
            seen.extend((output, isinstance(output, Tensor) and version_of(output)))

        before_head = head.register_forward_pre_hook(note_input, with_kwargs=True, prepend=True)
        with before_head, head.register_forward_hook(note_output):
            output = module(inputs)
        if len(seen) != 3 or output is not seen[1] or not isinstance(output, Tensor) or version_of(output) != seen[2]:
            raise _NotConstant
        return seen[0]

    def _check_samplewise(self, alone: Tensor, among_others: Tensor) -> None:
        slack = 1e-4 if self._model.precision.autocast_dtype is None else 3e-2
        slack *= rounding_slack(self._model.device)
        if alone.shape != among_others.shape or (alone - among_others).float().norm() > slack * alone.float().norm():
            raise _NotConstant
        self._is_samplewise = True


def _is_constant(dataset: Any) -> bool:
    """Whether reading a sample always gives the same. A dataset class of the user's own may augment."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    is_ours = type(dataset).__module__.startswith("plfed.")
    return is_ours or isinstance(dataset, list) or tensor_rows(dataset) is not None
