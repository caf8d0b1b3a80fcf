"""Using trained models: as files for other programs, or to predict on new input."""

from plfed.export.models import export_models
from plfed.export.predictions import write_predictions

__all__ = ["export_models", "write_predictions"]
