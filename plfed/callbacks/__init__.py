"""What happens between rounds."""

from plfed.callbacks.base import Callback
from plfed.callbacks.monitoring import EarlyStopping, ModelCheckpoint
from plfed.callbacks.progress import ProgressBar

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint", "ProgressBar"]
