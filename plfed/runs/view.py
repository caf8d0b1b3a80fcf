"""The part of the trainer that reads the run that is open: its models and how far it has come."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from plfed.backends.simulation import Simulation
from plfed.core.algorithm import Algorithm
from plfed.core.options import Options
from plfed.metrics import directions
from plfed.runs.run import Run
from plfed.scoring import accumulation
from plfed.scoring.client_models import ClientModels
from plfed.scoring.scoring import directions_seen


class RunView:
    """What users and callbacks ask of a trainer once ``fit`` or ``load`` has opened a run."""

    _options: Options
    _open: Run | None
    check_val_every_n_rounds: int | None

    def predict(self, client: str, inputs: Any) -> Any:
        """A client's outputs for ``inputs``, a dataset or its ``DataLoader``, prepared as the run's data is."""
        if isinstance(inputs, DataLoader):
            collate = self._simulation.data.collate_fn or default_collate
            if type(inputs) is not DataLoader or inputs.collate_fn != collate or inputs.batch_sampler is None:
                raise TypeError("This DataLoader makes its batches otherwise than the run's data. Give a dataset.")
            inputs = Subset(inputs.dataset, [row for batch in inputs.batch_sampler for row in batch])
        return self.client_models(client).predict({client: inputs})[client]

    def client_state_dict(self, client: str) -> dict[str, Tensor]:
        """The model that ``client`` would use, which a new instance of the module can load."""
        return self.client_models(client).state_dict(client)

    def client_state_dicts(self, new: bool = False) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each client's id and model, or with ``new`` each adapted client's. A rank gets its own share of them."""
        models = self.client_models(new=new)
        yield from models.state_dicts(models.ids)

    def client_models(self, client: str | None = None, new: bool = False) -> ClientModels:
        """The trained clients' models; or the adapted clients', if ``new`` or if only they include ``client``."""
        return self._run.models(client, new)

    def global_state_dict(self) -> dict[str, Tensor]:
        """The server's part of the model, under the model's own keys. Empty if it holds none."""
        shared = self._simulation.server.global_model
        return {} if shared is None else self._simulation.model.layout.state_dict(shared)

    @property
    def algorithm(self) -> Algorithm:
        return self._simulation.algorithm

    @property
    def validates(self) -> bool:
        """Whether ``fit`` scores validation data."""
        return self.check_val_every_n_rounds is not None and bool(self._simulation.clients.val)

    @property
    def seed(self) -> int:
        return (self._options if self._open is None else self._simulation.options).seed

    @property
    def current_round(self) -> int:
        """The number of completed rounds."""
        return 0 if self._open is None else self._simulation.round

    @property
    def history(self) -> Sequence[dict[str, Any]]:
        """The rows of ``metrics.csv``."""
        return [] if self._open is None else self._run.progress.scored

    @property
    def should_stop(self) -> bool:
        """Set it to end the run after this round."""
        return self._run.progress.stopped

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._run.progress.stopped = value

    def keep_as_best(self) -> None:
        """From ``on_round_end``: save this round, and keep it as the checkpoint ``best``."""
        self._run.progress.best_round = self.current_round

    def higher_is_better(self, name: str) -> bool | None:
        """The direction of the score with this full name, or ``None`` if it is neither declared nor a standard one."""
        configured = (accumulation.named_metrics(own.module.configure_metrics()) for own in self._simulation.each)
        metrics = {name: metric for own in configured for name, metric in own.items()}
        plain = directions.OVER_CLIENTS.sub("", name.split("/", 2)[-1])
        declared = metrics[plain].higher_is_better if plain in metrics else directions_seen(self._simulation).get(plain)
        return not name.endswith("_std") and (directions.higher_is_better(name) if declared is None else declared)

    @property
    def _run(self) -> Run:
        if self._open is None:
            raise RuntimeError("The trainer has no run yet. Call `fit`, or `load` to reopen one.")
        return self._open

    @property
    def _simulation(self) -> Simulation:
        return self._run.simulation
