"""Different models for different clients."""

from collections.abc import Sequence
from typing import NoReturn

from lightning.pytorch import LightningModule

from plfed.client import ClientModule
from plfed.models.base import SupervisedModel
from plfed.models.split import SplitModel, as_client_module
from plfed.utils.checks import check_count, check_range


class ModelGroup(ClientModule):
    """Gives each client one of several modules. A run trains copies of them, and leaves them as they are.

    Args:
        members: Ready models or LightningModules. Client i gets member i modulo their number.
        assign: Each client's member instead, as its position in ``members``, by the client's id.
        features: The width D to which every body's features are pooled, under a new linear head.
        shared: The small model that FML, FedKD and FedMRL average. The default is ``MLP([32])``.
        lr: A learning rate for all members, in place of their own.
    """

    def __init__(
        self,
        members: Sequence[LightningModule],
        assign: dict[str | int, int] | None = None,
        features: int | None = None,
        shared: ClientModule | None = None,
        lr: float | None = None,
    ) -> None:
        super().__init__()
        self.members = list(map(as_client_module, members))
        self._shared = [shared]  # In a list, so that it is no layer of this module.
        if not self.members:
            raise ValueError("`members` is empty. Give a list of modules, such as `[MLP([64]), CNN()]`.")
        if len({member.reads_text for member in self.members}) > 1:
            raise ValueError("Some members have their own tokenizer, and others read token ids. Choose one kind.")
        self.assign = None if assign is None else {str(client): member for client, member in assign.items()}
        if wrong := [client for client, own in (self.assign or {}).items() if own not in range(len(self.members))]:
            raise ValueError(f"`assign` gives {wrong[0]!r} no member. Give a position from 0 to {len(members) - 1}.")
        self.features = None if features is None else check_count("features", features)
        self.lr, self.reads_text = None if lr is None else check_range("lr", lr), self.members[0].reads_text
        for position, own in enumerate(self.members if lr is not None else ()):
            if not isinstance(own, SupervisedModel) or (isinstance(own, SplitModel) and own._has_own_optimizer):
                raise ValueError(f"Member {position} makes its own optimizer, which would ignore `lr`. Leave it out.")

    def extra_repr(self) -> str:
        return "\n".join(map(repr, [*self.members, *filter(None, self._shared)]))

    def parts(self) -> NoReturn:
        raise TypeError("A ModelGroup is the whole model of a simulated run, and has no layers. Give one member here.")
