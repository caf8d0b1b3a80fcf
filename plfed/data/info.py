"""What a model needs to know about the data in order to build itself."""

from dataclasses import dataclass, field

from torch import Tensor

from plfed.data.samples.labels import TrainingTargets


@dataclass(frozen=True)
class DataInfo:
    """The shape of a task.

    Attributes:
        input_shape: The shape of one input, without the batch dimension.
        num_classes: The number of classes, or ``None`` for regression.
        num_targets: The number of values to predict in regression. With none, the samples are texts to write.
        class_names: The original name of each class index, where known.
        target_mean: The mean of each regression target in the training data, if models should allow for it.
        target_std: Likewise, the standard deviation of each.
        vocab_size: The number of token ids, where inputs are text. Id 0 is padding.
        word_vectors: Pretrained vectors, a row for each token id.
        pixel_mean: What the data module subtracts from each channel of images in [0, 1], if it normalises them.
        pixel_std: What it then divides each channel by.
        targets: The training targets, for counting classes and telling one-hot rows from several labels.
    """

    input_shape: tuple[int, ...]
    num_classes: int | None = None
    num_targets: int = 1
    class_names: tuple[str, ...] | None = None
    target_mean: tuple[float, ...] | None = None
    target_std: tuple[float, ...] | None = None
    vocab_size: int | None = None
    word_vectors: Tensor | None = field(default=None, compare=False, repr=False)
    pixel_mean: tuple[float, ...] | None = field(default=None, compare=False, repr=False)
    pixel_std: tuple[float, ...] | None = field(default=None, compare=False, repr=False)
    targets: TrainingTargets | None = field(default=None, compare=False, repr=False)
