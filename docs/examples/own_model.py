"""A regressor of your own, on datasets of your own."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import MeanAbsoluteError

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedRep


class Regressor(ClientModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(20, width), nn.Tanh())
        self.head = nn.Linear(width, 1)

    def loss(self, output, target):
        return F.mse_loss(output, target)

    def configure_metrics(self):
        return {"mae": MeanAbsoluteError()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


def main() -> float:
    torch.manual_seed(0)
    shared, train, test = torch.randn(20, 2) / 20**0.5, {}, {}
    for site in range(30):  # Every site's target depends on the same two features, in a way of its own.
        inputs = torch.randn(60, 20)
        targets = torch.tanh(inputs @ shared) @ torch.randn(2, 1)
        train[f"site {site}"] = TensorDataset(inputs[:40], targets[:40])
        test[f"site {site}"] = TensorDataset(inputs[40:], targets[40:])

    model, data = Regressor(), FederatedDataModule.from_clients(train, test=test, batch_size=10)
    trainer = FederatedTrainer(max_rounds=40)
    trainer.fit(model, data, FedRep(head_epochs=3, body_epochs=3))

    mine = Regressor()
    mine.load_state_dict(trainer.client_state_dict("site 7"))
    return trainer.test(model, data)["test/personal/mae"]


if __name__ == "__main__":
    main()
