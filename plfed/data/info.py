"""What a model needs to know about the data in order to build itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataInfo:
    """The shape of a task.

    Attributes:
        input_shape: The shape of one input, without the batch dimension.
        num_classes: The number of classes, or ``None`` for regression.
        num_targets: The number of values to predict in regression.
        class_names: The original name of each class index, where known.
    """

    input_shape: tuple[int, ...]
    num_classes: int | None = None
    num_targets: int = 1
    class_names: tuple[str, ...] | None = None
