"""A cohort's batches, planned ahead and loaded as they are asked for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from plfed.engine.execution.batches import Batch
from plfed.engine.execution.loader import Samples


class BatchStream(Iterator[Batch]):
    """Fills the empty batches of ``plan`` with the samples at their positions.

    Nothing of an algorithm's runs between two batches of a stream, so the engine may look ahead in it.
    """

    def __init__(
        self, samples: Samples, plan: Iterable[tuple[Batch, Tensor]], check_interrupt: Callable[[], None]
    ) -> None:
        self._samples, self._plan, self._check_interrupt = samples, iter(plan), check_interrupt
        self._ahead: deque[tuple[Batch, Tensor]] = deque()

    def __next__(self) -> Batch:
        batch, positions = self._ahead.popleft() if self._ahead else next(self._plan)
        self._check_interrupt()
        self._samples.fill(batch, positions)
        batch.holds_features, batch.positions = self._samples.holds_features, positions
        return batch

    def remaining(self) -> list[Batch]:
        """The batches that are yet to come, still empty."""
        self._ahead.extend(self._plan)
        return [batch for batch, _ in self._ahead]
