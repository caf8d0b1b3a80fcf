"""Models, losses, hooks and callbacks that are put together at random give the results of a plain PyTorch loop."""

import random
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import Local
from plfed.callbacks import Callback
from plfed.utils.seeding import derive_seed
from tests.engine.support import assert_close, fit, models, summary

ROUNDS, BATCH, WIDTH = 3, 5, 6


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def as_sequence(x):
    return x.view(-1, 3, 2)


def tokens(x):
    return (x[:, :3] > 0).long() + (x[:, 3:] > 0)


def attend(x, layer):
    x = as_sequence(x)
    return layer(x, src_key_padding_mask=(x[..., 0] > 0) & (torch.arange(3) > 0)).flatten(1)


def attend_causally(x, layer):
    heads = as_sequence(layer(x))[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2, is_causal=True).flatten(1)


def constrained(x, layer):
    layer.weight.data = layer.weight.data.clamp(-0.3, 0.3)
    return layer(x)


BLOCKS = {
    "linear": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(inplace=True)),
    "smooth": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()),
    "idle dropout": lambda: nn.Dropout(0.0),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.AlphaDropout(0.1)),
    "norms": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Dropout1d(0.2), nn.Flatten()
    ),
    "embedding": lambda: Function(lambda x, layer: x + layer(tokens(x)).flatten(1), nn.Embedding(3, 2, padding_idx=0)),
    "lstm": lambda: Function(
        lambda x, layer: layer(as_sequence(x))[0].flatten(1),
        nn.LSTM(2, 1, 2, batch_first=True, dropout=0.2, bidirectional=True),
    ),
    "gru": lambda: Function(lambda x, layer: layer(as_sequence(x).transpose(0, 1))[1][-1], nn.GRU(2, WIDTH, 2)),
    "rnn": lambda: Function(
        lambda x, layer: layer(as_sequence(x), x[None].tanh())[0][:, -1], nn.RNN(2, WIDTH, bias=False, batch_first=True)
    ),
    "encoder": lambda: Function(attend, nn.TransformerEncoderLayer(2, 2, 4, 0.2, batch_first=True, norm_first=True)),
    "causal attention": lambda: Function(attend_causally, nn.Linear(WIDTH, WIDTH)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "cell": lambda: Function(lambda x, cell: cell(x, (x, x))[0], nn.LSTMCell(WIDTH, WIDTH)),
    "bag": lambda: Function(lambda x, layer: layer(tokens(x)), nn.EmbeddingBag(3, WIDTH, padding_idx=0)),
    "images": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 2, (2, 1)), nn.GroupNorm(1, 2), nn.Dropout(0.2), nn.Flatten()
    ),
    "noise": lambda: Function(lambda x: x + 0.1 * torch.randn_like(x) * torch.rand(())),
    "max norm": lambda: Function(constrained, nn.Linear(WIDTH, WIDTH)),
}
LOOPED = ["max norm", "spectral norm", "cell"]

# What a loss adds from the second round on, which no trial before the first can see.
LATE_TERMS = [
    lambda module, output: 0,
    lambda module, output: 0.1 * module.head.weight.square().sum(),
    lambda module, output: np.random.rand() * output.square().mean(),
    lambda module, output: random.random() * output.square().mean(),
    lambda module, output: (output * torch.randn(output.shape)).mean(),
    lambda module, output: output.square().mean() if output[0, 0] > 0 else 0,
    lambda module, output: F.embedding(output.argmax(1), module.head.weight, padding_idx=1).square().mean(),
    lambda module, output: module.head.extra.square().sum() if output[0, 0] > 0 else 0,
]
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.1),
    partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, eps=1e-4),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
    partial(torch.optim.RMSprop, lr=0.003, momentum=0.5, eps=1e-4),
    partial(torch.optim.Adagrad, lr=0.05, eps=1e-4),
]


def raise_dropout(module):
    for layer in module.modules():
        if type(layer) is nn.Dropout:
            layer.p = 0.4


def double_logits(module):
    module.head.register_forward_hook(lambda layer, inputs, output: 2 * output)


CHANGES = [lambda module: None, raise_dropout, double_logits]


class Composed(ClientModule):
    def __init__(self, blocks, term, optimizer):
        super().__init__()
        self.body, self.head = nn.Sequential(*(BLOCKS[name]() for name in blocks)), nn.Linear(WIDTH, 3)
        self.head.extra = nn.Parameter(torch.ones(2))
        self.term, self.optimizer, self.is_late = term, optimizer, False
        self.double()

    def loss(self, output, target):
        return F.cross_entropy(output, target) + (self.term(self, output) if self.is_late else 0)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class ReadsItsIndex(Composed):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (0.5 if self.is_late and batch_idx == 2 else 1)


class ScalesGradients(Composed):
    def on_after_backward(self):
        self.head.weight.grad *= 0.5


class AfterRoundOne(Callback):
    def __init__(self, module, change):
        self.module, self.change = module, change

    def on_round_end(self, trainer, metrics):
        if trainer.current_round == 1:
            self.module.is_late = True
            self.change(self.module)


def by_hand(module, client, dataset, change, clip):
    module = deepcopy(module)
    optimizer = module.configure_optimizers()
    for round_ in range(1, ROUNDS + 1):
        visit = derive_seed(0, round_, client, 0, "train")
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(visit))
        for index, rows in enumerate(order.split(BATCH)):
            torch.manual_seed(seed := derive_seed(visit, 0, index, "step"))
            np.random.seed(seed % 2**32)
            random.seed(seed)
            optimizer.zero_grad()
            module.training_step(dataset[rows], index).backward()
            module.on_after_backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
        if round_ == 1:
            module.is_late = True
            change(module)
    return module.state_dict()


def check(module, sizes, change=CHANGES[0], clip=None):
    clients = {
        f"c{i}": TensorDataset(torch.randn(n, WIDTH).double(), torch.randint(3, (n,))) for i, n in enumerate(sizes)
    }
    expected = {client: by_hand(module, client, dataset, change, clip) for client, dataset in clients.items()}
    options = {"keep_optimizer_state": True, "gradient_clip_val": clip, "callbacks": AfterRoundOne(module, change)}
    trainer = fit(module, FederatedDataModule.from_clients(clients, batch_size=BATCH), Local(), ROUNDS, **options)
    assert_close(models(trainer), expected, 1e-9)
    return summary(trainer)["executor"]


@pytest.mark.parametrize("block", BLOCKS)
def test_each_kind_of_layer_is_batched_exactly(block):
    torch.manual_seed(0)
    executor = check(Composed(["linear", block], LATE_TERMS[0], OPTIMIZERS[3]), [7, 12, 10, 13])
    assert executor == ("loop" if block in LOOPED else "batched")


@pytest.mark.parametrize("seed", range(40))
def test_any_mixture_equals_the_plain_loop(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    blocks = draw.choices(list(BLOCKS)[: draw.choice([3, len(BLOCKS)])], k=draw.randint(1, 3))
    kind = draw.choice([Composed, Composed, ReadsItsIndex, ScalesGradients])
    module = kind(blocks, LATE_TERMS[seed % len(LATE_TERMS)], draw.choice(OPTIMIZERS))
    check(
        module, [draw.choice([2, 7, 10, 12, 13, 17]) for _ in range(4)], draw.choice(CHANGES), draw.choice([None, 0.5])
    )


def test_a_token_past_the_table_is_an_error_and_not_the_next_clients_row():
    module = Composed([], LATE_TERMS[0], OPTIMIZERS[0])
    module.body = nn.Embedding(3, WIDTH).double()
    clients = {
        name: TensorDataset(torch.tensor(own), torch.tensor([0, 1]))
        for name, own in (("a", [0, 1]), ("b", [1, 3]), ("c", [0, 1]))
    }
    with pytest.raises(IndexError):
        fit(module, FederatedDataModule.from_clients(clients), Local())
