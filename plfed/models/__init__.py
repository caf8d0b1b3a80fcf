"""Ready client modules, and wrappers that make a client module of any network."""

from plfed.models.cnn import CNN
from plfed.models.dense import MLP, Linear

__all__ = ["CNN", "MLP", "Linear"]
