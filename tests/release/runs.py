"""Short seeded runs with sampling, minibatches and augmentation, written against the released names alone."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, Corruption, FederatedDataModule, FederatedTrainer, algorithms
from plfed.models import GaussianModel, Linear

ALGORITHMS = (
    *("APFL", "Ditto", "FPFC", "FedAvg", "FedAvgFT", "FedBABU", "FedBN", "FedCR", "FedDyn", "FedMTL", "FedPer"),
    *("FedProx", "FedRep", "L2SGD", "LGFedAvg", "LinearFedRep", "Local", "PFedMac", "PFedMe", "PerFedAvg"),
    *("ProxSkip", "SCAFFOLD"),
)
VARIANTS = {
    "Ditto-adam": {"keep_optimizer_state": True, "gradient_clip_val": 0.5},
    "FedRep-dropout": {"keep_optimizer_state": True},
    "FedAvg-faults": {"dropout_rate": 0.3, "corruption": Corruption(0.4, "noise")},
    "FedPer-dense": {},
}
CASES = (*ALGORITHMS, *VARIANTS)
ROUNDS, STORED_ROUND = 4, 2
# sin(n²) for n from 0. Its last bit differs between processors, and a stored run refuses data that differs at all.
WAVES = load_file(Path(__file__).parents[1] / "fixtures/release-3f10ede/waves.safetensors")["waves"]


def waves(*shape, start):
    """Irregular values that do not depend on any library's random numbers."""
    return WAVES[start : start + math.prod(shape)].clone().view(shape)


class Network(ClientModule):
    def __init__(self, variant):
        super().__init__()
        between = {"dense": nn.Identity(), "dropout": nn.Dropout(0.3)}.get(variant, nn.BatchNorm1d(4))
        self.body = nn.Sequential(nn.Linear(5, 4, bias=variant != "adam"), between, nn.Tanh())
        self.head = nn.Linear(4, 3)
        self.adam = variant == "adam"
        for start, parameter in enumerate(self.double().parameters()):
            parameter.data = waves(*parameter.shape, start=50 * start + 1)

    def configure_optimizers(self):
        if self.adam:
            return torch.optim.Adam(self.parameters(), lr=0.01)
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def jitter(inputs, generator):
    return inputs + 0.1 * torch.rand(inputs.shape, generator=generator, dtype=torch.float64)


def federation(regression):
    def dataset(size, start):
        inputs = waves(size, 5, start=start)
        return TensorDataset(inputs, inputs[:, :1] - inputs[:, 1:2] if regression else inputs[:, :3].argmax(1))

    train = {f"c{i}": dataset(size, 1000 * i) for i, size in enumerate((18, 10, 14, 7, 10))}
    val, test = ({c: dataset(6, start + 1000 * i) for i, c in enumerate(train)} for start in (300, 600))
    return FederatedDataModule.from_clients(train, val, test, 4, augment=jitter, num_classes=None if regression else 3)


def run(case, run_dir, rounds=ROUNDS, ckpt_path=None, executor="auto"):
    """The numbers that a case leads to, by name."""
    name, _, variant = case.partition("-")
    torch.manual_seed(0)  # For the layers that GaussianModel adds.
    model = Network(variant)
    if name == "FedCR":
        model = GaussianModel(model, 2, 4, 3)
    elif name == "LinearFedRep":
        model = Linear(rank=2, bias=False, input_shape=[5], num_targets=1, lr=0.02)
    trainer = FederatedTrainer(
        rounds,
        participation=1 if name in ("L2SGD", "ProxSkip") else 0.6,
        seed=7,
        accelerator="cpu",
        precision="64-true",
        executor=executor,
        run_dir=run_dir,
        enable_progress_bar=False,
        **VARIANTS.get(case, {}),
    )
    trainer.fit(model, federation(name == "LinearFedRep"), getattr(algorithms, name)(), ckpt_path)
    return numbers(trainer)


def numbers(trainer):
    found = {key: value for key, value in trainer.test(verbose=False).items() if key.endswith(("loss", "accuracy"))}
    for client, state in trainer.client_state_dicts():
        values = torch.cat([state[key].flatten().double() for key in sorted(state)])
        found[f"weights of {client}"] = float(values @ waves(len(values), start=1))
    for key in ("bytes_up", "bytes_down", "train/loss"):
        found[key] = sum(row.get(key, 0) for row in trainer.history)
    return found
