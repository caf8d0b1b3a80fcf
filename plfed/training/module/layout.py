"""Finds a module's tensors, and decides which are trained, which follow a part and which are constant."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from plfed.client import ClientModule, overrides
from plfed.core.lora import lora_traits
from plfed.core.weights import Part, Slot, Weights
from plfed.utils.frozen_base import FrozenBase
from plfed.utils.internals import buffer_table, parameter_table


@dataclass(frozen=True)
class PlacedSlot(Slot):
    """A slot with its ``layer``, and every place in the module that refers to its tensor."""

    layer: nn.Module
    places: tuple[tuple[dict[str, Any], str], ...]


class Layout:
    """A module's tensors in a fixed order, body first, with their starting values on ``device``.

    Frozen parameters whose names match a pattern of ``movable`` count as buffers, so that an algorithm can change them.

    Attributes:
        slots: Each distinct tensor, by the first of its state-dict keys.
        whole: The part that holds everything.
        initial: The trainable values and buffers that everyone starts from.
        constants: Frozen parameters and constant buffers, held once for all clients.
        base: The tensors of the module's frozen base, in their own type. They are in no state dict or checkpoint.
        sharded: The matrices of that base that ranks divide. Blanks stand for them, and ``read`` gives one whole.
        adapted: Whether trainable layers lie within that base, which then keeps its dropout whatever is trained.
        frozen_layers: The layers that always run in eval mode: those whose parameters are all frozen or, in an adapted
            base, just those among them that keep running statistics.
    """

    def __init__(
        self,
        module: ClientModule,
        device: torch.device,
        dtype: torch.dtype | None = None,
        movable: Collection[str] = (),
        shard: bool = False,
    ) -> None:
        self._base: FrozenBase | None = getattr(module, "frozen_base", None)
        self.adapted = self._base is not None and self._base.adapted
        self.frozen_layers = [layer for layer in module.modules() if _is_frozen(layer)]
        frozen = {id(inner): inner for layer in self.frozen_layers for inner in layer.modules()}
        if self.adapted:
            self.frozen_layers = [layer for layer in frozen.values() if getattr(layer, "track_running_stats", False)]
        self._template = module.state_dict(keep_vars=True)
        keys = {id(value): key for key, value in reversed(self._template.items())}
        found = [(_as_movable(slot, t, movable, dtype), t) for slot, t in _find_slots(module, keys, frozen)]
        found.sort(key=lambda pair: pair[0].side != "body")
        self.slots = {slot.name: slot for slot, _ in found}
        self._names = {key: keys[id(value)] for key, value in self._template.items()}
        plain = {name: Slot(name, s.kind, s.side, s.shape, s.traits) for name, s in self.slots.items()}
        self.whole = Part.whole(plain, lambda test: [name for name, slot in self.slots.items() if test(slot.layer)])
        if not self.whole.params:
            raise ValueError(f"{type(module).__name__} has nothing to train. Unfreeze its head, at least.")

        values = {slot.name: tensor.detach() for slot, tensor in found}
        dtypes = {values[name].dtype for name in self.whole.params}
        if dtype is None and dtypes not in ({torch.float32}, {torch.float64}):
            raise ValueError(
                f"The trainable weights are {', '.join(sorted(map(str, dtypes)))}. Keep them all in float32 or all in "
                "float64, and choose 16-bit arithmetic with `precision`."
            )
        self.dtype, self.device = dtype or dtypes.pop(), device
        held = [n for n, s in self.slots.items() if s.kind == "constant" and self._base and n in self._base.keys]
        matrices = [name for name in held if shard and values[name].dim() > 1 and values[name].is_floating_point()]
        blanks = {name: values[name].new_full((), torch.nan) for name in matrices}
        if shard and not blanks:
            raise ValueError("`shard` is 'base', and the model has no frozen base. Set `lora_rank` or `freeze_body`.")
        self.sharded, self.read = [self._template[name] for name in sorted(blanks)], lambda tensor: tensor
        self.base = {n: self._in_own_type(blanks.get(n, values[n])).expand_as(values.pop(n)) for n in held}
        self.start_from(values)

    def _in_own_type(self, tensor: Tensor) -> Tensor:
        widened = self.dtype == torch.float64 and tensor.is_floating_point()
        return tensor.to(self.device, self.dtype if widened else None)

    @cached_property
    def base_description(self) -> dict[str, str] | None:
        """The name and the checksum of the frozen base, if there is one."""
        return self._base.describe(self._template, self.read) if self._base and self._base.keys else None

    def layers_of(self, names: Collection[str]) -> list[str]:
        """The outermost layers whose trainable tensors are all among ``names``."""
        paths = {name: list(accumulate(name.split("."), "{}.{}".format)) for name in self.whole.params}
        others = {path for name, own in paths.items() if name not in names for path in own}
        return list(dict.fromkeys(next(p for p in own if p not in others) for n, own in paths.items() if n in names))

    def fits(self, values: Mapping[str, Tensor]) -> bool:
        """Whether ``values`` has the names and shapes of :meth:`values`."""
        own = {name: slot.shape for name, slot in self.slots.items() if name not in self.base}
        return {name: value.shape for name, value in values.items() if name not in self.base} == own

    def start_from(self, values: Mapping[str, Tensor]) -> None:
        """Take the starting values of all tensors but the base's from ``values``."""
        moved = {n: v.to(self.device, self.dtype if v.is_floating_point() else None) for n, v in values.items()}
        params = torch.cat([moved[name].flatten() for name in self.whole.params])
        self.initial = Weights(self.whole, params, {name: moved[name].clone() for name in self.whole.buffers})
        names = [name for name, slot in self.slots.items() if slot.kind == "constant" and name not in self.base]
        # Those beside a base, such as a new pooler, work on its activations and keep their type as it does.
        self.constants = {name: self._in_own_type(values[name]) if self._base else moved[name] for name in names}

    def values(self) -> dict[str, Tensor]:
        """The starting values of all tensors but the base's, by name."""
        return self.initial.named() | self.constants

    def state_dict(self, weights: Weights) -> dict[str, Any]:
        """One model's tensors under the module's own keys, with the same part's constants but without the base."""
        values = {name: value for name, value in self.constants.items() if name in weights.part.names} | weights.named()
        state = {}
        for key, name in self._names.items():
            if name in values:
                state[key] = values[name].to("cpu", copy=True)
            elif weights.part is self.whole and name not in self.base:
                state[key] = self._template[key]  # A module's extra state.
        return state


def _is_frozen(layer: nn.Module) -> bool:
    parameters = list(layer.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def _as_movable(slot: PlacedSlot, tensor: Tensor, movable: Collection[str], dtype: torch.dtype | None) -> PlacedSlot:
    if slot.kind != "constant" or not any(fnmatchcase(slot.name, pattern) for pattern in movable):
        return slot
    if dtype is None and tensor.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"The algorithm changes `{slot.name}` by steps that {tensor.dtype} would round away. Load the model in "
            "float32, as `dtype: float32` does."
        )
    return replace(slot, kind="buffer")


def _walk(module: ClientModule) -> Iterator[tuple[str, tuple[nn.Module, ...], str | None, dict[str, Any], str]]:
    """Every path to every tensor: with the layers on the way, the side that it lies on, its table and its key there."""
    roots = {id(layer): side for side, layers in module.parts().items() for layer in layers}
    nested = bool(overrides(module, "parts"))  # Only then may a head lie inside the body.
    seen: dict[str, tuple[tuple[nn.Module, ...], str | None]] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        outer, inherited = seen[path.rpartition(".")[0]] if path else ((), None)
        own = path if not nested and path in ("body", "head") else roots.get(id(layer))
        seen[path] = (*outer, layer), (own or inherited) if nested else (inherited or own)
        for table in (parameter_table(layer), buffer_table(layer)):
            for key in (key for key, entry in table.items() if entry is not None):
                yield f"{path}.{key}".lstrip("."), *seen[path], table, key


def _find_slots(module: ClientModule, keys: dict[int, str], frozen: Collection[int]) -> list[tuple[PlacedSlot, Tensor]]:
    uses = defaultdict[int, list[Any]](list)
    for *way, table, key in _walk(module):
        uses[id(table[key])].append((*way, table, key))
    slots: list[tuple[PlacedSlot, Tensor]] = []
    for identity, found in uses.items():
        path, layers, _, table, key = found[0]
        layer, tensor, name = layers[-1], table[key], keys.get(identity, path)
        sides = {side: where for where, _, side, _, _ in found if side}
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"`{name}` has no shape yet. Run one batch through the model before training.")
        if table is parameter_table(layer):
            kind = "param" if tensor.requires_grad else "constant"
        else:
            changes = sides and identity in keys and id(layer) not in frozen and bool(tensor.isfinite().all())
            kind = "buffer" if changes else "constant"
        if kind == "param" and not sides:
            raise ValueError(
                f"`{name}` is trainable but in neither the body nor the head. Move it into one, or freeze it."
            )
        if kind != "constant" and len(sides) > 1:
            raise ValueError(
                f"`{sides['body']}` and `{sides['head']}` are one tensor, tied across the body and the head. "
                "Untie them, or put both in one part."
            )
        places = tuple((table, key) for *_, table, key in found)
        traits = {"class": type(layer).__name__, "tracks": bool(getattr(layer, "track_running_stats", False))}
        traits |= lora_traits(name, layers)
        slots.append((PlacedSlot(name, kind, next(iter(sides), None), tensor.shape, traits, layer, places), tensor))
    return slots
