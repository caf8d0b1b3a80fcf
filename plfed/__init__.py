"""Personalized federated learning on Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plfed.algorithms import Aggregator, Algorithm, ClientCallback, Cohort
    from plfed.client import ClientModule
    from plfed.core.messages import DivergenceError
    from plfed.data import FederatedDataModule
    from plfed.site.corruption import Corruption
    from plfed.trainer import FederatedTrainer

__version__ = "0.2.0"
__all__ = [
    "Aggregator",
    "Algorithm",
    "ClientCallback",
    "ClientModule",
    "Cohort",
    "Corruption",
    "DivergenceError",
    "FederatedDataModule",
    "FederatedTrainer",
]

# Importing Lightning takes seconds, so each name is imported when it is first used.
_MODULES = {
    **dict.fromkeys(("Aggregator", "Algorithm", "ClientCallback", "Cohort"), "plfed.algorithms"),
    "ClientModule": "plfed.client",
    "Corruption": "plfed.site.corruption",
    "DivergenceError": "plfed.core.messages",
    "FederatedDataModule": "plfed.data",
    "FederatedTrainer": "plfed.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'plfed' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
