"""Under label skew, every score is scikit-learn's on that client's samples, or on all of them, or is absent."""

import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import classification as tc

from plfed.metrics import metrics_by_name
from tests.scores.support import Echo, scored, untrained

pytestmark = pytest.mark.filterwarnings("ignore")

HELD = {"all": [0, 1, 2, 3], "two": [0, 2], "first": [0], "last": [1], "three": [1, 2, 3], "again": [0, 1, 2, 3]}
SIZES = dict(zip(HELD, (23, 10, 5, 1, 14, 23), strict=True))


def macro(score, truths, values):
    each = [s for t, v in zip(truths.T, values.T, strict=True) if t.any() and not math.isnan(s := score(t, v))]
    return np.mean(each) if each else math.nan


def auroc(truth, values):
    return sk.roc_auc_score(truth, values) if len(set(truth)) == 2 else math.nan


def ece(right, confidence):
    bins = np.minimum((confidence * 15).astype(int), 14)
    return sum(abs((right - confidence)[bins == b].sum()) for b in range(15)) / len(right)


def multiclass(logits, y):
    p, guess, hot, own = softmax(logits, 1), logits.argmax(1), np.eye(4)[y], {"labels": np.unique(y)}
    recall = sk.recall_score(y, guess, labels=range(4), average=None, zero_division=np.nan)
    return {
        "accuracy": sk.accuracy_score(y, guess),
        "balanced_accuracy": sk.balanced_accuracy_score(y, guess),
        "f1": sk.f1_score(y, guess, average="macro", **own),
        "auroc": macro(auroc, hot, p),
        "average_precision": macro(sk.average_precision_score, hot, p),
        "ece": ece(guess == y, p.max(1)),
        "tm_accuracy": sk.recall_score(y, guess, average="macro", **own),
        "tm_micro": sk.accuracy_score(y, guess),
        "tm_top2": sk.top_k_accuracy_score(y, p, labels=range(4)),
        "tm_precision": sk.precision_score(y, guess, average="macro", zero_division=0, **own),
        "tm_f2": sk.fbeta_score(y, guess, beta=2, average="weighted"),
        "tm_jaccard": sk.jaccard_score(y, guess, average="macro", **own),
        "tm_kappa": sk.cohen_kappa_score(y, guess, labels=range(4), weights="quadratic"),
        "tm_mcc": sk.matthews_corrcoef(y, guess) if len(set(y)) > 1 else math.nan,
        "tm_auroc": macro(auroc, hot, p),
        "tm_ap": sk.average_precision_score(hot, p, average="weighted"),
    } | {f"tm_recall_{label}": value for label, value in enumerate(recall)}


def multiclass_metrics():
    return {
        "tm_accuracy": tc.MulticlassAccuracy(4),
        "tm_micro": tm.Accuracy("multiclass", num_classes=4),
        "tm_top2": tc.MulticlassAccuracy(4, 2, "micro"),
        "tm_precision": tc.MulticlassPrecision(4),
        "tm_f2": tc.MulticlassFBetaScore(2.0, 4, average="weighted"),
        "tm_jaccard": tc.MulticlassJaccardIndex(4),
        "tm_kappa": tc.MulticlassCohenKappa(4, weights="quadratic"),
        "tm_mcc": tc.MulticlassMatthewsCorrCoef(4),
        "tm_auroc": tc.MulticlassAUROC(4),
        "tm_ap": tc.MulticlassAveragePrecision(4, "weighted"),
        "tm_recall": tc.MulticlassRecall(4, average=None),
    }


def binary(logits, y):
    p, guess, nan = expit(logits[:, 0]), logits[:, 0] > 0, {"zero_division": np.nan}
    precision = sk.average_precision_score(y, p) if y.any() else math.nan
    return {
        "accuracy": sk.accuracy_score(y, guess),
        "balanced_accuracy": sk.balanced_accuracy_score(y, guess),
        "f1": sk.f1_score(y, guess, **nan),
        "auroc": auroc(y, p),
        "average_precision": precision,
        "ece": ece(guess == y, np.maximum(p, 1 - p)),
        "tm_accuracy": sk.accuracy_score(y, guess),
        "tm_strict": sk.precision_score(y, p > 0.7, **nan),
        "tm_recall": sk.recall_score(y, guess, **nan),
        "tm_specificity": sk.recall_score(y, guess, pos_label=0, **nan),
        "tm_auroc": auroc(y, p),
        "tm_ap": precision,
    }


def binary_metrics():
    return {
        "tm_accuracy": tc.BinaryAccuracy(),
        "tm_strict": tc.BinaryPrecision(0.7),
        "tm_recall": tc.BinaryRecall(),
        "tm_specificity": tc.BinarySpecificity(),
        "tm_auroc": tc.BinaryAUROC(),
        "tm_ap": tc.BinaryAveragePrecision(),
    }


def multilabel(logits, y):
    p, guess = expit(logits), logits > 0
    return {
        "accuracy": 1 - sk.hamming_loss(y, guess),
        "balanced_accuracy": np.mean([sk.balanced_accuracy_score(*pair) for pair in zip(y.T, guess.T, strict=True)]),
        "f1": macro(sk.f1_score, y, guess),
        "auroc": macro(auroc, y, p),
        "average_precision": macro(sk.average_precision_score, y, p),
        "ece": ece((guess == y).ravel(), np.maximum(p, 1 - p).ravel()),
        "tm_accuracy": 1 - sk.hamming_loss(y, guess),
        "tm_f1": macro(sk.f1_score, y, guess),
        "tm_micro": sk.f1_score(y, guess, average="micro", zero_division=np.nan),
        "tm_auroc": macro(auroc, y, p),
        "tm_ap": sk.average_precision_score(y, p, average="micro") if y.any() else math.nan,
    }


def multilabel_metrics():
    return {
        "tm_accuracy": tc.MultilabelAccuracy(3),
        "tm_f1": tc.MultilabelF1Score(3),
        "tm_micro": tc.MultilabelF1Score(3, average="micro"),
        "tm_auroc": tc.MultilabelAUROC(3),
        "tm_ap": tc.MultilabelAveragePrecision(3, "micro"),
    }


def regression(output, y):
    r2 = sk.r2_score(y, output) if y.std() else math.nan
    errors = {"rmse": sk.root_mean_squared_error(y, output), "mae": sk.mean_absolute_error(y, output), "r2": r2}
    return errors | {
        "tm_mse": errors["rmse"] ** 2,
        "tm_r2": r2,
        "tm_mape": sk.mean_absolute_percentage_error(y, output),
    }


def regression_metrics():
    return {"tm_mse": tm.MeanSquaredError(), "tm_r2": tm.R2Score(), "tm_mape": tm.MeanAbsolutePercentageError()}


def bce(output, target):
    return F.binary_cross_entropy_with_logits(output, target.reshape(output.shape).to(output))


def squares(output, target):
    return F.mse_loss(output[:, 0], target)


TASKS = {
    "multiclass": (multiclass, multiclass_metrics, 4, None, lambda classes: classes),
    "binary": (binary, binary_metrics, 1, bce, lambda classes: classes % 2),
    "multilabel": (multilabel, multilabel_metrics, 3, bce, lambda c: torch.stack([c % 2, c // 2, c == 3], 1).long()),
    "regression": (regression, regression_metrics, 1, squares, lambda classes: 1 + classes.double() / 1024),
}


def skewed(width, relabel):
    """Outputs with ties, of which those of the client "first" all lie in [0, 1], as probabilities would."""
    generator, sites = torch.Generator().manual_seed(0), {}
    for client, classes in HELD.items():
        labels = torch.tensor(classes * 30)[: SIZES[client]]
        outputs = torch.randn(len(labels), width, generator=generator).double() + F.one_hot(labels % width, width)
        outputs[-1] = outputs[0]
        sites[client] = TensorDataset(outputs.sigmoid() if client == "first" else outputs, relabel(labels))
    return sites


_EXPECTED = {}


def by_sklearn(reference, sites):
    if reference not in _EXPECTED:
        pooled = map(torch.cat, zip(*(data.tensors for data in sites.values()), strict=True))
        own = {client: reference(*(t.numpy() for t in data.tensors)) for client, data in sites.items()}
        _EXPECTED[reference] = own, reference(*(tensor.numpy() for tensor in pooled))
    return _EXPECTED[reference]


def assert_as_sklearn(trainer, sites, reference, names):
    (overall, rows), (expected, pooled) = scored(trainer), by_sklearn(reference, sites)
    for name in filter(names, pooled):
        defined = {client: own[name] for client, own in expected.items() if not math.isnan(own[name])}
        assert {c: row[name] for c, row in rows.items() if name in row} == pytest.approx(defined, rel=1e-8), name
        worst = (max if name.endswith(("ece", "mse", "mae", "mape")) else min)(defined.values())
        figures = [overall.get(name + end, 0) for end in ("", "_mean", "_worst10", "_undefined")]
        assert figures == pytest.approx(
            [pooled[name], np.mean(list(defined.values())), worst, len(sites) - len(defined)], rel=1e-8
        ), name


@pytest.mark.parametrize("executor", ["auto", "loop"])
@pytest.mark.parametrize("task", TASKS)
def test_configured_metrics(task, executor):
    reference, stock, width, loss, relabel = TASKS[task]
    sites = skewed(width, relabel)
    named = [name for name in by_sklearn(reference, sites)[1] if not name.startswith("tm_")]
    trainer = untrained(Echo(width, metrics_by_name(named) | stock(), loss), sites, executor=executor)
    assert_as_sklearn(trainer, sites, reference, bool)


@pytest.mark.parametrize("where", ["step", "hook"])
@pytest.mark.parametrize("task", TASKS)
def test_metrics_that_the_module_updates_and_logs_itself(task, where):
    reference, stock, width, loss, relabel = TASKS[task]

    class Logs(Echo):
        def __init__(self):
            super().__init__(width, {}, loss)
            self.metrics = tm.MetricCollection(stock())

        def test_step(self, batch, batch_idx):
            output = self(batch[0]).squeeze(1)
            chances = output.softmax(1) if task == "multiclass" else output.sigmoid()
            self.metrics.update(output if task == "regression" else chances, batch[1])
            if where == "step":
                self.log_dict(self.metrics)

        def on_test_epoch_end(self):
            for name, values in self.metrics.compute().items() if where == "hook" else ():
                self.log_dict({f"{name}_{i}": v for i, v in enumerate(values)} if values.ndim else {name: values})
            self.metrics.reset()

    sites = skewed(width, relabel)
    assert_as_sklearn(untrained(Logs(), sites), sites, reference, lambda name: name.startswith("tm_"))


@pytest.mark.parametrize("task", ["multiclass", "binary", "multilabel"])
def test_probabilities_score_as_their_logits_do(task):
    reference, stock, width, _, relabel = TASKS[task]
    finish = lambda logits: logits.sigmoid().round(decimals=12)  # noqa: E731  Or a last bit may break a tie.
    loss = lambda p, y: F.binary_cross_entropy(p, y.reshape(p.shape).to(p))  # noqa: E731
    if task == "multiclass":
        finish, loss = lambda logits: logits.softmax(1), lambda p, y: F.nll_loss(p.log(), y)
    metrics = metrics_by_name(["accuracy", "balanced_accuracy", "f1", "auroc", "average_precision", "ece"]) | stock()
    sites = skewed(width, relabel)
    assert_as_sklearn(untrained(Echo(width, metrics, loss, finish), sites), sites, reference, bool)


def test_other_metrics_are_absent_without_both_classes_and_plfed_says_for_how_many():
    metrics = {
        "binned": tc.BinaryAUROC(thresholds=5),
        "partial": tc.BinaryAUROC(0.5),
        "mcc": tc.BinaryMatthewsCorrCoef(),
    }
    sites = skewed(1, lambda classes: classes % 2)
    with pytest.warns(UserWarning, match="binned for 3, partial for 3, mcc for 3 of 6 clients"):
        _, rows = scored(untrained(Echo(1, metrics, bce), sites))
    assert [client for client, row in rows.items() if row.keys() == {"loss"}] == ["first", "last", "two"]
    logits, labels = (tensor.numpy() for tensor in sites["all"].tensors)
    assert rows["all"]["binned"] == pytest.approx(sk.roc_auc_score(labels, (expit(logits) * 4).astype(int)))
    assert rows["all"]["partial"] == pytest.approx(sk.roc_auc_score(labels, logits, max_fpr=0.5))
    assert rows["all"]["mcc"] == pytest.approx(sk.matthews_corrcoef(labels, logits > 0))


def test_a_float32_model_is_scored_in_float64():
    generator = torch.Generator().manual_seed(0)
    targets = 10_000 + torch.randn(2, 50, generator=generator)
    outputs = targets + torch.randn(2, 50, generator=generator) / 4
    sites = {str(i): TensorDataset(outputs[i, :, None], targets[i]) for i in range(2)}
    metrics = {"r2": tm.R2Score(), "adjusted": tm.R2Score(adjusted=1), "explained": tm.ExplainedVariance()}
    overall, _ = scored(untrained(Echo(1, metrics, squares).float(), sites))
    pair = targets.flatten().double(), outputs.flatten().double()
    expected = [r2 := sk.r2_score(*pair), 1 - (1 - r2) * 99 / 98, sk.explained_variance_score(*pair)]
    assert [overall[name] for name in metrics] == pytest.approx(expected, abs=1e-7)
