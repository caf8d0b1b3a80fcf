"""Further starting weights for a model, drawn as its layers draw their own."""

import torch

from plfed.core.weights import Part, Weights
from plfed.training.module.binding import BoundModule
from plfed.utils.seeding import preserved_rng, seed_globals


def draw_weights(model: BoundModule, part: Part, seed: int) -> Weights:
    """The initial weights, with ``part`` drawn anew by ``reset_parameters`` in the layers that have that method."""
    layout = model.layout
    layers = dict.fromkeys(layout.slots[name].layer for name in part.params)
    inside = {inner for layer in layers for inner in layer.modules()}
    values = layout.values()
    drawn = {name: values[name].to("cpu", copy=True) for name, slot in layout.slots.items() if slot.layer in inside}
    try:
        model.bind(drawn)  # Copies on the host, so that every device draws the same.
        with preserved_rng(), torch.no_grad():
            seed_globals(seed)
            for layer in layers:
                if hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()  # type: ignore[operator]
    finally:
        model.unbind()
    weights = layout.initial.clone()
    for name, view in weights.named().items():
        if name in part.names and name in drawn:
            view.copy_(drawn[name])
    return weights
