"""Using trained models: as files for other programs, or to predict on new input."""

from plfed.export.adapters import export_adapters
from plfed.export.loading import Export, load_export
from plfed.export.models import export_models
from plfed.export.predictions import write_predictions

__all__ = ["Export", "export_adapters", "export_models", "load_export", "write_predictions"]
