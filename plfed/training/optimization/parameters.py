"""One client's weights as real parameters, for the module's own optimizer and hooks to work on."""

import torch
from torch import Tensor, nn

from plfed.client import overrides
from plfed.core.weights import Part, Weights
from plfed.training.module.binding import BoundModule
from plfed.training.module.hooks import START_HOOKS
from plfed.utils.internals import tensor_hooks
from plfed.utils.seeding import derive_seed


class Parameters:
    """Binds parameters that share their memory with ``weights``, one model's, and carry the user's tensor hooks.

    What the module's hooks freeze or thaw holds for every later client, like any other change to the module.
    """

    def __init__(self, model: BoundModule, weights: Weights) -> None:
        self._model, self._buffers, self._views = model, weights.buffers, weights.part.split(weights.params)
        # `data` gives each tensor a version counter of its own, so that one may be changed in place during a pass.
        self.tensors = {name: nn.Parameter(view.data) for name, view in self._views.items()}
        self._flags: dict[str, bool] = {}
        model.bind(self.tensors)

    def start(self, part: Part) -> None:
        """Get ready to train ``part``, once the optimizer is made."""
        model = self._model
        for name, parameter in self.tensors.items():
            before, after = tensor_hooks(model.originals[name])
            for hook in before:
                parameter.register_hook(hook)
            for hook in after:
                parameter.register_post_accumulate_grad_hook(hook)
        self.rebind(part)
        if not model.started:
            self._call_start_hooks()
        self._flags = {name: name in part.names and name not in model.frozen for name in self.tensors}
        for name, flag in self._flags.items():
            self.tensors[name].requires_grad_(flag)

    def rebind(self, part: Part) -> None:
        """Bind these weights again, as an algorithm may have run the module on others since the last step."""
        self._model.bind(self.tensors | self._buffers)
        self._model.train(part)

    @torch.no_grad()
    def collect(self) -> None:
        """Take in what the module assigned to a parameter's ``data``, or to a buffer."""
        self._model.collect(self._buffers)
        for name, parameter in self.tensors.items():
            if parameter.data_ptr() != (view := self._views[name]).data_ptr():
                parameter.data = view.copy_(parameter).data

    def finish(self) -> None:
        """Keep what the hooks froze and thawed."""
        for name, parameter in self.tensors.items():
            if parameter.requires_grad != self._flags[name]:
                (self._model.frozen.discard if parameter.requires_grad else self._model.frozen.add)(name)
        if thawed := [name for name, constant in self._model.layout.constants.items() if constant.requires_grad]:
            raise RuntimeError(
                f"A hook thaws `{thawed[0]}`, which was frozen when the run began, so no client has a copy of it to "
                "train. Leave it trainable in `__init__`, and freeze it in `on_train_start`."
            )

    def _call_start_hooks(self) -> None:
        model = self._model
        if hooks := overrides(model.module, *START_HOOKS):
            before: dict[str, Tensor] = {name: tensor.clone() for name, tensor in (self._views | self._buffers).items()}
            model.seed(derive_seed("start"))
            for hook in hooks:
                getattr(model.module, hook)()
            self.collect()
            if changed := [n for n, t in (self._views | self._buffers).items() if not torch.equal(t, before[n])]:
                raise RuntimeError(
                    f"`{'` or `'.join(hooks)}` changes `{changed[0]}`, which would reach one client alone. Set "
                    "starting weights in `__init__` or `setup`."
                )
            model.frozen |= {name for name, parameter in self.tensors.items() if not parameter.requires_grad}
        model.started = True
