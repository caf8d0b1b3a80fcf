"""plfed's own metrics. They need not be told the number of classes, and score a whole cohort of clients at once."""

from collections.abc import Callable, Sequence
from functools import partial

from torchmetrics import Metric

from plfed.metrics.outputs import IGNORED_LABEL
from plfed.metrics.own import AUROC, F1, MAE, R2, RMSE, Accuracy, AveragePrecision, BalancedAccuracy, CalibrationError
from plfed.utils.checks import check_choice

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

FOR_CLASSES: dict[str, Callable[[], Metric]] = {
    "accuracy": Accuracy,
    "balanced_accuracy": BalancedAccuracy,
    "f1": F1,
    "auroc": AUROC,
    "average_precision": AveragePrecision,
    "ece": CalibrationError,
}
OF_ONE_CLASS = {"f1": F1, "average_precision": AveragePrecision}
FOR_NUMBERS: dict[str, Callable[[], Metric]] = {"rmse": RMSE, "mae": MAE, "r2": R2}


def metrics_by_name(names: Sequence[str], positive: int = 1) -> dict[str, Metric]:
    """New metrics for ``configure_metrics``. Of two classes, F1 and average precision score ``positive``.

    >>> metrics_by_name(["accuracy", "auroc"])
    {'accuracy': Accuracy(), 'auroc': AUROC()}
    """
    known = FOR_CLASSES | FOR_NUMBERS | {name: partial(kind, positive) for name, kind in OF_ONE_CLASS.items()}
    return {name: known[check_choice("metrics", name, tuple(known))]() for name in names}
