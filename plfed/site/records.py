"""A client's record: all that it keeps between visits, as flat tensors.

Beside the algorithm's state, a record has a group of fields under each of these prefixes.
"""

from collections.abc import Mapping

from torch import Tensor

from plfed.site.store import Record

OPTIMIZERS, STEPS, MEMORY = "_optimizers", "_steps/", "_channel/"
UNVISITED = "_unvisited"  # The client has been scored, and has not trained yet.
MODULE = "_module:"
"""What the client has changed in its module, in layers that each lie on those before: ``trained``; what validation left
with the ``personal`` or the ``global`` model; what the hooks that end training did; and what a test left."""


def fields(record: Mapping[str, Tensor], prefix: str) -> Record:
    return {name.removeprefix(prefix): tensor for name, tensor in record.items() if name.startswith(prefix)}


def with_fields(record: Mapping[str, Tensor], prefix: str, values: Mapping[str, Tensor]) -> Record:
    """``record`` with ``values`` in place of its fields under ``prefix``."""
    others = {name: tensor for name, tensor in record.items() if not name.startswith(prefix)}
    return others | {prefix + name: tensor for name, tensor in values.items()}


def layer(name: str) -> str:
    return f"{MODULE}{name}:"
