"""What passes between the server and the sites: tensors and plain values, and never a live object."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from plfed.core.weights import State, Weights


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


class DivergenceError(FloatingPointError):
    """An update was not finite. It reached neither the global model nor a checkpoint."""


@dataclass
class RoundCounter:
    """``current`` is the round that a site is running, from 1, or else the last that it completed."""

    current: int = 0
    running: bool = False


@dataclass
class Request:
    """One piece of work for some clients.

    Attributes:
        round: The server's round, from 1. With ``exchange``, its position in that round, it is the request's id.
        task: The method of the algorithm's callback that does the work.
        visits: How often each of ``clients`` has answered in this round already, where it has.
        personal: What each is sent beside ``message``, a row a client.
        asked: The clients in the whole exchange; under Poisson sampling, which hides that, their mean number.
        weighting: How the uploads are summed, but for those that are ``stacked`` or ``summed``. See ``Aggregator``.
    """

    round: int
    exchange: int
    task: str
    clients: list[int]
    visits: dict[int, int]
    message: State
    personal: State
    asked: int
    weighting: str
    stacked: list[str]
    summed: list[str]
    sparse: list[str]


@dataclass
class Reply:
    """What a request came to for its ``clients``. They keep their new records only once the server commits.

    Attributes:
        totals: The uploads' tensors by flat name: their weighted sum, or a row for each client. Integers are doubles.
        dtypes: The name of the type in which each was uploaded.
        parts: For each upload, the names of its weights, or ``None`` if it is a tensor.
        diverged: The clients whose update is not finite, and so is left out.
        stopped: The clients that have ended their own training.
        sums: What the steps logged, summed over ``counts`` samples.
    """

    clients: list[int]
    totals: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    parts: dict[str, list[str] | None] = field(default_factory=dict)
    diverged: list[int] = field(default_factory=list)
    stopped: list[int] = field(default_factory=list)
    nbytes: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


class Backend(Protocol):
    """Where each client lives. It carries the server's requests there, and knows nothing of the algorithm."""

    ids: list[str]
    sizes: list[int]
    specs: list[Spec]

    def ask(self, question: str, *arguments: Any) -> Any:
        """A site's answer to what only a module or data can tell."""

    def start(self, shared: list[str] | None) -> None:
        """Tell the sites which tensors the global model has, if there is one."""

    def begin(self, round: int, history: list[dict[str, Any]]) -> None:
        """Start a round. The sites' schedulers follow ``history``, which has a row for each round before."""

    def submit(self, request: Request) -> None: ...

    def collect(self) -> list[Reply]:
        """The replies to all that was submitted."""

    def commit(self, clients: list[int]) -> None:
        """End the round, and make what ``clients`` have staged in it last."""

    def abort(self) -> None:
        """End the round, and drop what was staged."""
