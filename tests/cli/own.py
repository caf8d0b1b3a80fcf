"""What a user might write, to be named by ``class_path``."""

import os
import warnings

import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import Aggregator, ClientCallback, ClientModule, FederatedDataModule
from plfed.callbacks import Callback
from plfed.data import Clients


class OwnNet(ClientModule):
    def __init__(self, width: int = 4, classes: int = 2):
        super().__init__()
        if width < 1:
            raise ValueError("The width must be positive.")
        self.body, self.head = nn.Sequential(nn.Linear(3, width), nn.Tanh()), nn.Linear(width, classes)


class AgeingNet(OwnNet):
    def __init__(self):
        super().__init__()
        warnings.warn("AgeingNet is going away.", DeprecationWarning, stacklevel=2)


class OwnData(FederatedDataModule):
    def __init__(self, size: int = 12, classes: int = 2, offset: int = 0, **kwargs):
        super().__init__(**kwargs)
        self.size, self.classes, self.offset = size, classes, offset

    def load_clients(self):
        def part(seed):
            inputs = torch.randn(self.size, 3, generator=torch.Generator().manual_seed(seed + self.offset))
            return TensorDataset(inputs, inputs[:, : self.classes].argmax(1))

        return Clients({"a": part(0), "b": part(1)}, test={"a": part(2), "b": part(3)})


class OwnClient(ClientCallback):
    def __init__(self, step: float = 1.0):
        self.step = step

    def local_update(self, cohort, message):
        weights = cohort.model(message["model"])
        return {"model": weights + torch.full_like(weights.params, self.step)}


class OwnServer(Aggregator):
    def aggregate(self, server, uploads):
        server.state["model"] = uploads.mean("model")


class Accident(Callback):
    """Ends a run before ``round`` while the file ``trouble`` exists: with an error, Ctrl-C or a dead process."""

    def __init__(self, round: int = 1, kind: str = "error", seed: int | None = None):
        self.round, self.kind, self.seed = round, kind, seed

    def on_round_start(self, trainer):
        if trainer.current_round + 1 == self.round and os.path.exists("trouble") and self.seed in (None, trainer.seed):
            if self.kind == "crash":
                os._exit(9)
            raise KeyboardInterrupt if self.kind == "interrupt" else RuntimeError("The <disk> is on fire.")
