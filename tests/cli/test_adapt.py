import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import plfed.algorithms
from plfed import FederatedDataModule, FederatedTrainer
from plfed.models import MLP
from tests.cli.helpers import TABLE, TINY, rows, run, snapshot, write_visits


def federation(clients, classes=3, seed=0, size=12):
    generator = torch.Generator().manual_seed(seed)

    def part():
        inputs = torch.randn(size, 4, generator=generator)
        return TensorDataset(inputs, inputs[:, :classes].argmax(1))

    return {client: part() for client in clients}, {client: part() for client in clients}


def fitted(train, test, algorithm, **options):
    model, data = MLP(hidden=[5]), FederatedDataModule.from_clients(train, test=test, batch_size=None, **options)
    trainer = FederatedTrainer(max_rounds=2, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(model, data, algorithm)
    return trainer, model, data


def test_held_out_clients_never_affect_the_body_and_fit_a_head_on_k_samples():
    train, test = federation([str(client) for client in range(20)])
    held = ["3", "7", "11", "15", "19"]
    algorithm = plfed.algorithms.FedRep(head_epochs=2)
    trainer, model, data = fitted(train, test, algorithm, new_clients=held)
    without = ({client: own for client, own in split.items() if client not in held} for split in (train, test))
    body = trainer.global_state_dict()
    torch.testing.assert_close(body, fitted(*without, algorithm)[0].global_state_dict(), rtol=0, atol=0)

    before = snapshot(trainer.run_dir)
    scores = trainer.adapt(model, data, epochs=1, samples=1, verbose=False)
    assert snapshot(trainer.run_dir) == before
    correct = 0
    for client in held:
        state = trainer.client_state_dict(client)
        torch.testing.assert_close({key: state[key] for key in body}, body, rtol=0, atol=0)

        def features(inputs, state=state):
            return torch.relu(inputs @ state["body.1.weight"].T + state["body.1.bias"])

        # The head is one gradient step from the initial one, on exactly one of the client's training samples.
        inputs, targets = train[client].tensors
        errors = model.head(features(inputs)).softmax(1) - torch.eye(3)[targets]
        steps = model.head[0].weight - 0.05 * errors[:, :, None] * features(inputs)[:, None]
        assert (steps - state["head.0.weight"]).abs().amax((1, 2)).min() < 1e-6
        inputs, targets = test[client].tensors
        correct += ((features(inputs) @ state["head.0.weight"].T + state["head.0.bias"]).argmax(1) == targets).sum()
    assert scores["new/personal/accuracy"] == pytest.approx(int(correct) / (5 * 12))


def test_per_fedavg_takes_its_one_step():
    train, test = federation("abc")
    trainer, model, data = fitted(train, test, plfed.algorithms.PerFedAvg(inner_lr=0.3), new_clients=["c"])
    trainer.adapt(model, data, verbose=False)
    model.load_state_dict(trainer.global_state_dict())
    inputs, targets = train["c"].tensors
    torch.nn.functional.cross_entropy(model(inputs), targets).backward()
    expected = {name: param.detach() - 0.3 * param.grad for name, param in model.named_parameters()}
    torch.testing.assert_close(trainer.client_state_dict("c"), expected)


@pytest.mark.parametrize("name", ["Local", "FedAvg", "FedPer", "LGFedAvg", "Ditto", "SCAFFOLD", "APFL", "FPFC"])
def test_a_new_label_set_gets_a_head_to_suit_it(name):
    trainer, model, _ = fitted(*federation("ab"), getattr(plfed.algorithms, name)())
    train, test = federation("xy", classes=4, seed=1)
    trainer.adapt(model, FederatedDataModule.from_clients(train, test=test), epochs=1, verbose=False)
    state, shared = trainer.client_state_dict("x"), trainer.global_state_dict()
    assert state["head.0.weight"].shape == (4, 5)
    assert all(torch.equal(state[key], value) for key, value in shared.items() if key.startswith("body"))
    assert trainer.client_state_dict("a")["head.0.weight"].shape == (3, 5)


def test_new_clients_that_lack_a_class_keep_the_trained_head():
    trainer, model, _ = fitted(*federation("ab"), plfed.algorithms.FedAvg())
    train, test = federation("x", classes=2, seed=1)
    trainer.adapt(model, FederatedDataModule.from_clients(train, test=test), verbose=False)
    torch.testing.assert_close(trainer.client_state_dict("x"), trainer.global_state_dict())


def test_scores_against_samples_and_epochs(capsys):
    run(f"fit {TINY} --data.new_clients 2 --trainer.run_dir a")
    before = snapshot("a")
    cli = run("adapt --config a/config.yaml --ckpt_path last --samples [3,null] --epochs [0,4] --output new")
    found = rows("new/adaptation.csv")
    assert [(row["samples"], row["epochs"]) for row in found] == [("3", "0"), ("3", "4"), ("", "0"), ("", "4")]
    losses = [float(row["new/personal/loss"]) for row in found]
    assert losses[0] == losses[2] > losses[3] == cli.scores["new/personal/loss"]
    assert {row["train_samples"] for row in rows("new/new_clients.csv") if row["samples"]} == {"3"}
    assert len(list(Path("new/models").glob("*.safetensors"))) == 2
    assert Path("new/adaptation.png").exists() and "2 new clients of FedRep" in capsys.readouterr().out
    assert snapshot("a") == before
    with pytest.raises(FileExistsError, match="holds other files"):
        run("adapt --config a --output a")


def test_new_files_are_encoded_as_the_runs_were_and_may_have_other_labels():
    write_visits("visits.csv")
    run(f"fit {TABLE} --data.new_clients [east] --trainer.run_dir a")
    run("export --config a --output old")
    write_visits("new.csv", sites=["west", "north"], labels=["low", "mid", "high"], seed=1, shift=10)
    run("adapt --config a/config.yaml --ckpt_path last --data.path new.csv --input new.csv --output new")
    old, new = (json.loads(Path(folder, "preprocessing.json").read_text()) for folder in ("old", "new/models"))
    assert new["columns"] == old["columns"]
    assert sorted(new["class_names"]) == ["high", "low", "mid"]
    west, body = load_file("new/models/west.safetensors"), load_file("old/shared/global.safetensors")
    assert west["head.0.bias"].shape == (3,)
    assert all(torch.equal(west[key], value) for key, value in body.items())
    predicted = rows("new/predictions.csv")
    assert [row["client"] for row in predicted] == [row["site"] for row in rows("new.csv")]
    assert {row["prediction"] for row in predicted} <= {"low", "mid", "high"}


def test_the_runs_own_files_may_move():
    write_visits("visits.csv")
    run(f"fit {TABLE} --data.new_clients [east] --trainer.run_dir a")
    expected = run("adapt --config a").scores
    Path("visits.csv").rename("moved.csv")
    with pytest.raises(FileNotFoundError, match=r"--trained_data\.path"):
        run("adapt --config a")
    assert run("adapt --config a --trained_data.path moved.csv").scores == expected


def test_an_own_model_may_change_its_head_with_the_labels():
    run("fit --model tests.cli.own.OwnNet --data tests.cli.own.OwnData --trainer.max_rounds 1 --trainer.run_dir a")
    with pytest.raises(ValueError, match="These are the clients that were trained"):
        run("adapt --config a --trust_code true")
    run("adapt --config a --trust_code true --data.offset 9 --data.classes 3 --model.classes 3 --output new")
    assert load_file("new/models/a.safetensors")["head.weight"].shape == (3, 4)
