"""plfed's own metrics. They need not be told the number of classes, and score a whole cohort of clients at once."""

from collections.abc import Callable, Sequence

from plfed.checks import check_choice
from plfed.metrics.base import CohortMetric
from plfed.metrics.classification import AUROC, F1, Accuracy, AveragePrecision, BalancedAccuracy, CalibrationError
from plfed.metrics.outputs import IGNORED_LABEL
from plfed.metrics.regression import MAE, R2, RMSE

__all__ = [
    "AUROC",
    "F1",
    "IGNORED_LABEL",
    "MAE",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "CalibrationError",
    "metrics_by_name",
]

FOR_CLASSES: dict[str, Callable[[], CohortMetric]] = {
    "accuracy": Accuracy,
    "balanced_accuracy": BalancedAccuracy,
    "f1": F1,
    "auroc": AUROC,
    "average_precision": AveragePrecision,
    "ece": CalibrationError,
}
FOR_NUMBERS: dict[str, Callable[[], CohortMetric]] = {"rmse": RMSE, "mae": MAE, "r2": R2}


def metrics_by_name(names: Sequence[str]) -> dict[str, CohortMetric]:
    """New metrics, as ``configure_metrics`` returns them.

    >>> metrics_by_name(["accuracy", "auroc"])
    {'accuracy': Accuracy(), 'auroc': AUROC()}
    """
    known = FOR_CLASSES | FOR_NUMBERS
    return {name: known[check_choice("metrics", name, tuple(known))]() for name in names}
