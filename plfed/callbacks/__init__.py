"""What happens between rounds."""

from plfed.callbacks.base import Callback, EarlyStopping, ModelCheckpoint
from plfed.callbacks.reporting import ProgressBar

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint", "ProgressBar"]
