"""What the ready models share: the task's loss and scores, SGD, and layers that are built to fit the data."""

import logging
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.client import ClientModule, Metrics, overrides
from plfed.data.clients import as_class_target
from plfed.data.info import DataInfo
from plfed.metrics import FOR_CLASSES, FOR_NUMBERS, OF_ONE_CLASS, metrics_by_name
from plfed.metrics.outputs import OUTPUT_KINDS
from plfed.models.surgery import load_weights
from plfed.utils.checks import check_choice, check_count, check_positive, check_range

_OF_SGD = {"lr", "momentum", "weight_decay"}
_OF_TASK = {"metric_names", "class_weights", "_multilabel_choice", "positive_class"}
log = logging.getLogger("plfed")

ClassWeights = str | list[float] | dict[str, float]


class SupervisedModel(ClientModule):
    """A classifier or a regressor that trains with SGD.

    Args:
        lr: The learning rate.
        momentum: SGD's momentum.
        weight_decay: The L2 penalty on every trainable tensor.
        metrics: The scores to report beside the loss: accuracy, balanced_accuracy, f1, auroc, average_precision or ece
            for classes, and rmse, mae or r2 for numbers. The default is accuracy, or rmse and mae.
        class_weights: Each class's weight in the loss: a list, a dict by class name, or ``balanced``, which is inverse
            to its count in all clients' training data. For several labels, the weight of each one's positives.
        multilabel: Whether a target is a row of 0s and 1s, with a label in each column. By default the data decides.
        output_kind: What the output holds, where plfed should not find that out itself: ``logits``, ``probabilities``,
            ``multilabel_logits``, ``multilabel_probabilities`` or ``numbers``.
        positive_class: The one of two classes that ``f1`` and ``average_precision`` describe. By default, the second.
    """

    dtype: torch.dtype  # That of new layers. Lightning makes it follow calls such as `double()`.
    _class_weight: Tensor | None
    _reads_label_rows = True  # Whether float rows of 0 and 1 may be classes.
    _takes_body_settings = True
    _optimizer_source: Sequence[ClientModule] = ()
    _stated: Collection[str] = ()  # The settings of SGD that a body must not replace.

    def __init__(
        self,
        lr: float = 0.05,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        metrics: list[str] | str | None = None,
        class_weights: Literal["balanced"] | list[float] | dict[str | int, float] | None = None,
        multilabel: bool | None = None,
        output_kind: str | None = None,
        positive_class: str | int | None = None,
    ) -> None:
        super().__init__()
        self.lr = check_range("lr", lr)
        self.momentum = check_range("momentum", momentum, 0, 1)
        self.weight_decay = check_range("weight_decay", weight_decay)
        names = metrics.replace(",", " ").split() if isinstance(metrics, str) else metrics
        self.metric_names = None if names is None else list(metrics_by_name(names))
        self.task_info: DataInfo | None = None
        self.class_weights = check_class_weights(class_weights)
        self.regression, self.multilabel, self._multilabel_choice = False, bool(multilabel), multilabel
        if output_kind is not None:
            self.output_kind = check_choice("output_kind", output_kind, OUTPUT_KINDS)
        listed = isinstance(self.class_weights, list)
        weight = torch.tensor(self.class_weights, dtype=torch.float64) if listed else None
        self.register_buffer("_class_weight", weight, persistent=False)
        self.positive_class, self._positive = positive_class, 1
        needs_data = positive_class is not None or (self.class_weights and not listed)
        if needs_data and not overrides(self, "build"):
            vars(self)["build"] = self._take_task  # Only a model with a `build` makes the trainer look at the data.

    def _set_sgd(self, **given: float | None) -> None:
        """Take the settings of SGD that are given. They win over a body's, also where they equal the default."""
        stated = {name: value for name, value in given.items() if value is not None}
        checked = SupervisedModel(**stated)  # type: ignore[arg-type]
        vars(self).update({name: getattr(checked, name) for name in stated}, _stated={*self._stated, *stated})

    def _take_settings(self, body: nn.Module) -> None:
        """Take each setting that this model leaves at its default from the client module that it is built around."""
        if not (isinstance(body, ClientModule) and self._takes_body_settings):
            return
        if lost := [n for n in ("loss", "training_step") if _is_users(body, n) and not _is_users(self, n)]:
            raise ValueError(
                f"{type(self).__name__} has a head of its own, so the `{lost[0]}` of its body, {type(body).__name__}, "
                f"cannot apply. Define it in a subclass of {type(self).__name__}, or give the layers alone as `body`."
            )
        plain = SupervisedModel()
        unset = {name for name in _OF_SGD | _OF_TASK if getattr(self, name) == getattr(plain, name)}
        unset -= set(self._stated)
        if getattr(body, "_has_own_optimizer", False) or _is_users(body, "configure_optimizers"):
            self._optimizer_source, unset = [body] if unset >= _OF_SGD else [], unset - _OF_SGD
        if isinstance(body, SupervisedModel):
            vars(self).update({name: getattr(body, name) for name in unset})
        if self.metric_names is None and _is_users(body, "configure_metrics") > _is_users(self, "configure_metrics"):
            vars(self)["configure_metrics"] = body.configure_metrics

    def _take_task(self, info: DataInfo, least_classes: int | None = None, numbers: bool = False) -> DataInfo:
        """Settle the loss and the class weights, and return ``info`` with the classes that the head needs, if any.

        Args:
            info: What the data says.
            least_classes: The number of classes that the user stated.
            numbers: Whether the user asked for a regression.
        """
        names = set(self.metric_names or ())
        classes = bool(least_classes or self.class_weights or names & FOR_CLASSES.keys())
        asked = classes or self._multilabel_choice
        if not numbers and not names & FOR_NUMBERS.keys() and (self._reads_label_rows or asked):
            info, self.multilabel = read_labels(info, self._multilabel_choice, classes)
        if info.num_classes is not None:
            info = replace(info, num_classes=max(info.num_classes, 0 if self.multilabel else least_classes or 0))
        elif self.class_weights:
            raise ValueError("`class_weights` weighs classes, and the targets are numbers. Leave it out.")
        if self.class_weights:
            self._class_weight = weigh_classes(self.class_weights, info, self.multilabel).to(self.device)
        if self.positive_class is not None or not self.multilabel:
            self._positive = find_positive(self.positive_class, info, self.metric_names or ())
        self.task_info = replace(info, targets=None, word_vectors=None)
        return info

    def loss(self, output: Any, target: Any) -> Tensor:
        """Cross-entropy for classes, and binary cross-entropy for several labels. For numbers, the mean squared
        error, in standard deviations if they are known."""
        if self.regression:
            target, head = target.reshape(output.shape), getattr(self, "head", None)
            if isinstance(scale := getattr(head, "rescale", None), Rescale):
                output, target = output / scale.std, target / scale.std
            return F.mse_loss(output, target)
        dtype = torch.promote_types(output.dtype, torch.float32)
        if self.class_weights and self._class_weight is None:
            raise ValueError("These `class_weights` depend on the data. Call `build(data.info)` first.")
        weight = None if self._class_weight is None else self._class_weight.to(dtype)
        if self.multilabel:
            return F.binary_cross_entropy_with_logits(output, target.to(dtype).reshape(output.shape), pos_weight=weight)
        if weight is not None and not isinstance(self.class_weights, list):  # The data may lack the last classes.
            weight = F.pad(weight, (0, output.shape[1] - len(weight)), value=1)
        return F.cross_entropy(output, as_class_target(target, output), weight)

    @property
    def _loss_is_cross_entropy(self) -> bool:
        plain = not (self.regression or self.multilabel or self.class_weights)
        return plain and getattr(self.loss, "__func__", None) is SupervisedModel.loss

    def configure_metrics(self) -> Metrics:
        if self.metric_names is None:
            return metrics_by_name(["rmse", "mae"]) if self.regression else super().configure_metrics()
        targets, fitting = ("numbers", FOR_NUMBERS) if self.regression else ("classes", FOR_CLASSES)
        if wrong := [name for name in self.metric_names if name not in fitting]:
            raise ValueError(
                f"`metrics` has {wrong[0]}, and this model's targets are {targets}. Choose among: {', '.join(fitting)}."
            )
        return metrics_by_name(self.metric_names, self._positive)

    def configure_optimizers(self) -> Any:
        for twin in map(copy, self._optimizer_source):
            vars(twin).update(_modules=self._modules, _parameters=self._parameters, _trainer=self._trainer)
            try:
                return twin.configure_optimizers()  # On this model's parameters.
            except AttributeError as error:
                own = type(self).__name__
                raise ValueError(f"The body's optimizer names layers that {own} lacks. Give `lr` to {own}.") from error
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay)


class Rescale(nn.Module):
    """``mean + std * x``: lets the layers before it work near unit scale, whatever the targets' units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=dtype))
        self.register_buffer("std", torch.tensor(std, dtype=dtype))

    def forward(self, standardised: Tensor) -> Tensor:
        return self.mean + self.std * standardised


class BuiltModel(SupervisedModel):
    """A model whose sizes come from the data. A subclass sets its options, then calls this constructor.

    Args:
        input_shape: The shape of one input. Give it, with ``num_classes`` or ``num_targets``, to build the layers
            without data, as when loading exported weights.
        num_classes: The number of classes. Data with more classes enlarges the head.
        num_targets: The number of values to predict, for regression.
        weights: What to start from: a safetensors or PyTorch file of this model's tensors, or an export's folder, of
            which the shared tensors are taken. The head's may be absent or of another shape.
    """

    head: nn.Sequential
    _regression_clip: float | None = 2.0

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        num_classes: int | None = None,
        num_targets: int | None = None,
        weights: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.weights, self._regresses = weights, num_targets is not None
        if num_classes is not None and num_targets is not None:
            raise ValueError("Give `num_classes` to classify or `num_targets` to regress, not both.")
        self._least_classes = None if num_classes is None else check_count("num_classes", num_classes)
        self._built_for: tuple[Any, int] | None = None
        if input_shape is not None and (num_classes or num_targets) is not None:
            targets = 1 if num_targets is None else check_count("num_targets", num_targets)
            self._create_layers(DataInfo(check_sizes("input_shape", input_shape), num_classes, targets))

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        """A new body and head for the data."""
        raise NotImplementedError

    def input_signature(self, info: DataInfo) -> Any:
        """What the body's shape depends on."""
        return tuple(info.input_shape)

    def build(self, info: DataInfo) -> None:
        """Create the layers. Those that fit the data already are kept, with their weights."""
        self._create_layers(self._take_task(info, self._least_classes, self._regresses))
        self.configure_metrics()  # A name that does not fit the task is refused before any training.

    def _create_layers(self, info: DataInfo) -> None:
        inputs, outputs = self.input_signature(info), info.num_classes or info.num_targets
        regression = info.num_classes is None
        if self._built_for == (inputs, outputs) and self.regression == regression:
            return
        body, head = self.layers(info, outputs)
        if regression and info.target_mean is not None and info.target_std is not None:
            head.add_module("rescale", Rescale(info.target_mean, info.target_std, self.dtype))
        if self._built_for is None or self._built_for[0] != inputs:
            self.body = body.to(self.device, self.dtype)
        self.head = head.to(self.device, self.dtype)
        self._built_for, self.regression = (inputs, outputs), regression
        if self.weights is not None:
            load_weights(self, self.weights, replaceable=("head",))

    @property
    def _default_clip(self) -> float | None:
        """The squared error is steep on outlying or correlated inputs. A limit needs targets of a known scale."""
        return self._regression_clip if isinstance(self.head[-1], Rescale) else None

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights, and the scale of the targets if they come with one."""
        if self._built_for is None:
            raise ValueError(
                f"This {type(self).__name__} has no layers yet. Give its constructor the input's size and "
                "`num_classes` (or `num_targets`), or call `build(data.info)`."
            )
        if "head.rescale.std" in state_dict and not isinstance(self.head[-1], Rescale):
            outputs = self._built_for[1]
            self.head.add_module("rescale", Rescale([0.0] * outputs, [1.0] * outputs, self.dtype).to(self.device))
        return super().load_state_dict(state_dict, *args, **kwargs)


def _is_users(module: nn.Module, method: str) -> bool:
    return not getattr(getattr(module, method), "__module__", "").startswith("plfed.")


def check_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """Return ``sizes`` as a tuple if it is a list of whole numbers above zero."""
    if isinstance(sizes, str) or not isinstance(sizes, Sequence):
        raise TypeError(f"`{name}` is {sizes!r}. Give a list of sizes, such as [128, 64].")
    return tuple(check_count(f"{name}[{position}]", size) for position, size in enumerate(sizes))


def read_labels(info: DataInfo, multilabel: bool | None, wants_classes: bool) -> tuple[DataInfo, bool]:
    """``info`` with a class for each column of one-hot or multi-label targets, and whether they are multi-label.

    A single column of 0.0 and 1.0, or targets whose scale the data states, stay numbers unless the model
    ``wants_classes``.
    """
    targets = info.targets
    if targets is None or len(targets.shape) > 1:
        return info, bool(multilabel)
    if multilabel:
        if targets.indicators is None:
            raise ValueError("`multilabel` is set, and the targets hold values other than 0 and 1. Leave it out.")
        return replace(info, num_classes=targets.width), True
    if targets.width == 1:
        binary = info.num_classes is None and wants_classes and targets.indicators == "binary"
        return replace(info, num_classes=2) if binary else info, False
    if (info.target_mean is not None and not wants_classes) or targets.indicators is None:
        return info, False
    several = targets.indicators == "multilabel"
    if several and multilabel is False:
        if info.num_classes is not None:
            raise ValueError("`multilabel` is false, and a target has several labels or none. Leave it out.")
        return info, False
    if multilabel is None:
        reading = f"{targets.width} labels" if several else "one-hot classes"
        remedy = f"The model's `multilabel={'false' if several else 'true'}` or `metrics=[rmse]` changes that."
        log.info("The targets are rows of 0 and 1, and are read as %s. %s", reading, remedy)
    return replace(info, num_classes=targets.width), several


def check_class_weights(weights: Any) -> ClassWeights | None:
    """``balanced``, or positive numbers in a list or by class name."""
    if weights is None or (isinstance(weights, str) and weights == "balanced"):
        return weights
    if isinstance(weights, Mapping):
        return {str(name): check_positive(f"class_weights[{name!r}]", weight) for name, weight in weights.items()}
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(listed, list | tuple) or not listed:
        raise ValueError(f"`class_weights` is {weights!r}. Give `balanced`, a list of weights or a dict by class name.")
    return [check_positive(f"class_weights[{position}]", weight) for position, weight in enumerate(listed)]


def weigh_classes(weights: ClassWeights, info: DataInfo, multilabel: bool) -> Tensor:
    """A weight for each class, or for the positives of each label. One that is not named, or has no sample, gets 1.

    Balanced, every class has the same total weight, and a label's positives weigh as much as its negatives.
    """
    classes = info.num_classes or 0
    if isinstance(weights, list):
        if len(weights) != classes:
            raise ValueError(f"`class_weights` has {len(weights)} values. Give one for each of the {classes} classes.")
        return torch.tensor(weights, dtype=torch.float64)
    if isinstance(weights, dict):
        names = [*(info.class_names or ()), *map(str, range(len(info.class_names or ()), classes))]
        if unknown := [name for name in weights if name not in names]:
            raise ValueError(f"`class_weights` names {unknown[0]!r}, which is no class. They begin {names[:10]}.")
        return torch.tensor([weights.get(name, 1.0) for name in names], dtype=torch.float64)
    if info.targets is None:
        raise ValueError("Balanced `class_weights` are counted in the data. Build the model with `data.info`.")
    if multilabel:
        negatives, positives = info.targets.label_counts().double()
        return (negatives / positives).where(negatives * positives > 0, 1)
    counts = info.targets.class_counts(classes).double()
    return (counts.sum() / (counts.count_nonzero() * counts)).where(counts > 0, 1)


def find_positive(name: str | int | None, info: DataInfo, metrics: Collection[str]) -> int:
    """The index of the class that F1 and average precision describe, where there are two."""
    names = info.class_names or ("0", "1")
    if name is None:
        if info.num_classes == 2 and names != ("0", "1") and (concerned := [m for m in metrics if m in OF_ONE_CLASS]):
            message = "The positive class of %s is %r. The model's `positive_class` changes that."
            log.info(message, " and ".join(concerned), names[-1])
        return 1
    if info.num_classes != 2:
        raise ValueError("`positive_class` chooses one of two classes, and the data does not have two. Leave it out.")
    return names.index(check_choice("positive_class", str(name), names))
