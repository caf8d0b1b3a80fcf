"""Checks that a private run takes nothing from a site's data before training, other than what was declared public."""

from collections.abc import Callable
from itertools import chain, islice

from plfed.client import ClientModule, overrides
from plfed.data import FederatedDataModule, PartitionedDataModule
from plfed.data.clients import first_tensor, take
from plfed.utils.seeding import preserved_rng

COMPARED_SHAPES = 32

Refusal = Callable[[str, str, str], Exception]


def check_public(
    data: FederatedDataModule, module: ClientModule, level: str, refusal: Refusal, known_head: bool
) -> None:
    """Refuse data, or a module that was built from it, that one protected client or sample could have changed.

    With ``known_head``, the size of the head is public already, as it is for new clients of a trained run.
    """
    source, model = type(data).__name__, type(module).__name__
    if undeclared := data.undeclared():
        reason = f"it takes {' and '.join(undeclared)} from the clients' data, without noise"
        raise refusal(reason, f"Declare what is public: {'; '.join(undeclared.values())}", source)
    if not overrides(module, "build") or (targets := data.info.targets) is None:
        return
    if targets.counted:
        reason = "it counts the clients' labels without noise, as `class_weights='balanced'` does"
        raise refusal(reason, "Give weights that are public, as numbers", model)
    if not module.reads_text and len(_input_shapes(data, module)) > 1:
        reason = "it is built for the shape of the first sample, and the samples differ in shape"
        raise refusal(reason, "Pad or crop them to one public shape", model)
    if known_head:
        return
    stated = data.num_classes if not isinstance(data, PartitionedDataModule) else len(data.class_names or ())
    if (classes := data.info.num_classes or 0) > max(2, stated or 0, getattr(module, "_least_classes", None) or 0):
        holders = targets.holders(classes - 1)
        if sum(map(bool, holders) if level == "client" else holders) == 1:
            reason = f"its number of classes would give away the one {level} that has the largest label"
            raise refusal(reason, "Give the model or `from_clients` a public `num_classes`", model)


def _input_shapes(data: FederatedDataModule, module: ClientModule) -> set[tuple[int, ...]]:
    """The shapes of the first client's first samples, and of the first sample of the next clients."""
    first, *others = islice(data.clients.train.values(), COMPARED_SHAPES)
    places = chain(((first, row) for row in range(min(len(first), COMPARED_SHAPES))), ((own, 0) for own in others))
    with preserved_rng():  # A lazy dataset may augment from the global generators.
        inputs = [first_tensor(module.split_batch(take(own, [row], data.collate_fn))[0]) for own, row in places]
        return {tuple((data.transform(own) if data.transform else own).shape) for own in inputs if own is not None}
