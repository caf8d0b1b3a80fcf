"""One architecture as plain data, which is all that the server knows of a model."""

from dataclasses import dataclass

from plfed.core.weights import Weights


@dataclass(frozen=True)
class Task:
    """What an algorithm may need to know of the model and its data.

    Attributes:
        classes: The number of logits, if a sample has one class and the head gives a logit for each; otherwise 0.
        features: The number D of values that enter the head for a sample; 0 if they are not one tensor.
        feature_shape: The shape in which they enter it.
        linear_head: Whether the head is one linear layer, so that two heads add up to a third.
    """

    classes: int
    features: int
    feature_shape: tuple[int, ...]
    linear_head: bool


@dataclass(frozen=True)
class Spec:
    """The weights that everyone starts from. Their part lists the model's tensors, with their shapes and sides."""

    initial: Weights
