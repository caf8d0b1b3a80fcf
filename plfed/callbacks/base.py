"""The hooks of the round loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from plfed.core.algorithm import refuse_misspelt_hooks

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer


class Callback:
    """Watches a run, on every rank. To end it, set ``trainer.should_stop`` on any of them."""

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, Callback)

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        """Before the first round, or the first after a checkpoint was restored."""

    def on_round_start(self, trainer: FederatedTrainer) -> None:
        """Before each round. ``trainer.current_round`` is still the number of completed ones."""

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        """After a round is scored and before it is saved. ``metrics`` is its row of ``metrics.csv``."""

    def on_fit_end(self, trainer: FederatedTrainer) -> None:
        """After the last round of a run that was not interrupted."""

    def teardown(self, trainer: FederatedTrainer) -> None:
        """When ``fit`` ends, however it does."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what :meth:`state_dict` gave. Called after :meth:`on_fit_start` when a run is resumed."""
