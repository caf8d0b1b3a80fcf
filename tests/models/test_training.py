"""The models under the trainer and the command line."""

import runpy
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchvision.models import resnet18, shufflenet_v2_x0_5

from plfed import FederatedDataModule, FederatedTrainer, algorithms
from plfed.algorithms import FedAvg, FedRep, Local
from plfed.cli import main
from plfed.data import Sent140
from plfed.models import LSTM, GaussianModel, SplitModel, TorchvisionModel
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.models.networks import Lit, Plain

SHORT = {kind: {"steps": 2, "inner_steps": 2} for kind in (algorithms.PFedMe, algorithms.PFedMac)}
SHORT |= {algorithms.PFedHN: {"steps": 2}, algorithms.FedALA: {"max_passes": 2}}


def fit(model, data, algorithm, rounds=2):
    trainer = FederatedTrainer(rounds, accelerator="cpu", enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, data, algorithm)
    return trainer


def federation(inputs, sizes, batch_size=4):
    labels = torch.arange(len(inputs)) % 3
    pairs = zip(inputs.split(sizes), labels.split(sizes), strict=True)
    clients = {f"c{number}": TensorDataset(*pair) for number, pair in enumerate(pairs)}
    return FederatedDataModule.from_clients(clients, test=clients, batch_size=batch_size)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "kind",
    [kind for kind in ALGORITHMS if kind not in (algorithms.LinearFedRep, algorithms.FedBN)],
    ids=lambda kind: kind.__name__,
)
def test_every_algorithm_trains_an_lstm_and_ignores_extra_padding(kind):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 6, (15, 1), generator=generator)
    tokens = torch.randint(1, 9, (15, 5), generator=generator) * (torch.arange(5) < lengths)
    model = LSTM(3, 4, vocab_size=9, num_classes=3, lr=0.01)
    if kind is algorithms.FedCR:
        model = GaussianModel(model, width=2, body_features=4, num_classes=3)
    elif kind in AROUND:
        model = AROUND[kind](model, input_shape=[5], num_classes=3)
    states, scores = [], []
    for padding in (0, 4):
        trainer = fit(model, federation(F.pad(tokens, (0, padding)), [2, 4, 9]), kind(**SHORT.get(kind, {})))
        states.append(trainer.client_state_dict("c2"))
        scores.append(trainer.test(verbose=False))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert scores[0] == scores[1]
    assert all(tensor.isfinite().all() for tensor in states[0].values())
    assert all(not torch.equal(states[0][key], start) for key, start in model.state_dict().items() if "lstm" in key)


def test_word_vectors_are_neither_trained_nor_sent():
    Path("tweets.csv").write_text(
        "".join(f"{4 * (n % 2)},1,d,q,u{n % 3},{['bad', 'good'][n % 2]}\n" for n in range(30))
    )
    Path("glove.txt").write_text("bad -1 0 0\ngood 1 0 0\n")
    data = Sent140("tweets.csv", tokenizer=str.split, vectors="glove.txt")
    trainer = fit(LSTM(hidden_size=2, lr=1), data, FedAvg(), rounds=10)
    assert trainer.client_state_dict("u0")["body.0.embedding.weight"][2:, 0].abs().tolist() == [1, 1]
    lstm, head = 4 * 2 * (3 + 2 + 2), 2 * 2 + 2
    assert trainer.history[0]["bytes_up"] == trainer.history[0]["bytes_down"] == 3 * 4 * (lstm + head)
    assert trainer.test(verbose=False)["test/personal/accuracy"] == 1


def test_a_lightning_module_trains_by_its_own_step_and_optimizer():
    network, data = Lit(), federation(inputs := randn(6, 4), [6], batch_size=None)
    expected, labels = deepcopy(network), torch.arange(6) % 3
    F.cross_entropy(expected.logits(inputs), labels, label_smoothing=0.2).backward()
    torch.optim.SGD(expected.parameters(), lr=0.25).step()
    trainer = fit(SplitModel(network, "out"), data, Local(), rounds=1)
    torch.testing.assert_close(trainer.client_state_dict("c0"), expected.state_dict())
    scores, correct = trainer.test(verbose=False), expected.logits(inputs).argmax(1) == labels
    assert scores["test/personal/acc"] == pytest.approx(correct.double().mean().item())
    assert scores["test/personal/mean_label"] == 1
    assert any(name.endswith("smoothed") for name in trainer.history[0])


@pytest.mark.parametrize("kind", [FedAvg, Local, algorithms.Ditto])
def test_a_frozen_body_keeps_its_weights_and_statistics(kind):
    network = Plain()
    state = fit(
        SplitModel(network, "out", freeze_body=True), federation(randn(12, 4), [4, 8]), kind()
    ).client_state_dict("c0")
    changed = [key for key, start in network.state_dict().items() if not torch.equal(state[key], start)]
    assert changed == ["out.weight", "out.bias"]


@pytest.mark.parametrize("head", [None, ["conv5", "fc"]])
def test_a_torchvision_model_trains_as_its_stock_network_does(head):
    model = TorchvisionModel("shufflenet_v2_x0_5", head, num_classes=3, lr=0.001).double()
    stock = SplitModel(shufflenet_v2_x0_5(num_classes=3).double(), head or "fc", lr=0.001)
    stock.load_state_dict(model.state_dict())
    data = federation(randn(8, 3, 8, 8).double(), [4, 4])
    states = [fit(each, data, FedRep(head_epochs=2), rounds=1).client_state_dict("c1") for each in (model, stock)]
    torch.testing.assert_close(*states)


def test_a_resnets_split_point_is_set_in_yaml(capsys):
    Path("resnet.yaml").write_text(
        """
        model:
          class_path: TorchvisionModel
          init_args: {name: resnet18, head: [layer4, fc]}
        data:
          class_path: Digits
          init_args:
            classes: [0, 1]
            test_fraction: 0.95
            partition: {class_path: IID, init_args: {num_clients: 2}}
        algorithm: FedPer
        trainer: {max_rounds: 1, enable_checkpointing: false, accelerator: cpu}
        """
    )
    trainer = main(["fit", "--config", "resnet.yaml"]).trainer
    stock, personal = resnet18(num_classes=2), trainer.client_state_dict("0")
    stock.load_state_dict(personal)
    assert set(personal) - set(trainer.global_state_dict()) == {k for k in personal if k.startswith(("layer4.", "fc."))}


def test_the_frozen_backbone_example():
    rng = np.random.RandomState(0)
    for client, colours in {"ann": ("red", "blue"), "bo": ("blue", "red")}.items():  # They disagree on every label.
        for label, colour in zip(("keep", "drop"), colours, strict=True):
            (folder := Path("photos", client, label)).mkdir(parents=True)
            for number in range(10):
                pixels = np.array(Image.new("RGB", (16, 16), colour)) // 2 + rng.randint(40, size=(16, 16, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    torch.manual_seed(0)
    network = resnet18(norm_layer=partial(torch.nn.BatchNorm2d, momentum=None))
    network(2 * randn(32, 3, 1, 1).expand(-1, -1, 16, 16))  # Random weights, with statistics that suit them.
    save_file(stored := network.state_dict(), "resnet18.safetensors")
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/frozen_backbone.py")
    trainer = example["personalize"]("photos", "resnet18.safetensors", rounds=2)
    state = trainer.client_state_dict("bo")
    assert all(torch.equal(state[key], stored[key]) for key in stored if not key.startswith("fc."))
    assert trainer.history[0]["bytes_up"] == 2 * 4 * (512 * 2 + 2)
    assert trainer.test(verbose=False)["test/personal/accuracy"] == 1
