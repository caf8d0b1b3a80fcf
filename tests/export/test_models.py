import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedPer, Local
from plfed.export import export_models
from plfed.models import MLP, SplitModel
from tests.cli.helpers import HOSTILE, TABLE, TINY, rows, run, write_visits

PLAIN_PYTORCH = """
import json, sys
import numpy as np, torch
from safetensors.torch import load_file
from torch import nn

model = nn.ModuleDict({
    "body": nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU()), "head": nn.Sequential(nn.Linear(16, 10))
})
model.load_state_dict(load_file("models/7.safetensors"))
steps = json.load(open("models/preprocessing.json"))["normalize"]
pixels, targets = torch.from_numpy(np.load("x.npy")), torch.from_numpy(np.load("y.npy"))
inputs = (pixels / steps["scale"] - steps["mean"][0]) / steps["std"][0]
assert not any(name.startswith(("plfed", "lightning")) for name in sys.modules)
print((model["head"](model["body"](inputs)).argmax(1) == targets).double().mean().item())
"""


def test_plain_pytorch_in_a_fresh_process_reproduces_client_7s_accuracy():
    cli = run("fit --model.hidden [16] --trainer.max_rounds 1 --algorithm.head_epochs 3 --trainer.run_dir a")
    run("export --config a/config.yaml --ckpt_path last --output models/")
    pixels, targets = zip(*cli.datamodule.clients.test["7"], strict=True)
    np.save("x.npy", torch.stack(pixels)), np.save("y.npy", torch.stack(targets))
    output = subprocess.run([sys.executable, "-c", PLAIN_PYTORCH], capture_output=True, text=True, timeout=120)
    assert output.returncode == 0, output.stderr
    logged = next(row for row in rows("a/clients.csv") if row["client"] == "7")
    assert float(output.stdout) == float(logged["test/personal/accuracy"])


def test_compact_files_and_programs_hold_the_same_models():
    trainer = run(f"fit {TINY} --model.batch_norm true --model.dropout 0.5 --trainer.run_dir a").trainer
    run("export --config a --output m --compact true --programs true --clients [0,2]")
    manifest = json.loads(Path("m/manifest.json").read_text())
    assert list(manifest["clients"]) == ["0", "2"]
    for client, file in manifest["clients"].items():
        own = load_file(f"m/{file}")
        assert sorted(own) == ["head.0.bias", "head.0.weight"]
        model = MLP(**manifest["model"]["init_args"]).eval()
        model.load_state_dict(load_file(f"m/{manifest['shared']}") | own)
        torch.testing.assert_close(model.state_dict(), trainer.client_state_dict(client), rtol=0, atol=0)
        program = torch.export.load(f"m/{manifest['programs'][client]}")
        assert (program.example_inputs[0][0] == 1).all()
        for count in (1, 7):
            inputs = torch.randn(count, 5)
            torch.testing.assert_close(program.module()(inputs), model(inputs))


@pytest.mark.parametrize("algorithm", [Local, FedPer])
def test_frozen_and_tied_tensors(algorithm):
    model = ClientModule()
    tied = nn.Linear(3, 3)
    model.body, model.head = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), tied, tied), nn.Linear(3, 2)
    data = FederatedDataModule.from_clients({"a": TensorDataset(torch.randn(6, 3), torch.arange(6) % 2)})
    trainer = FederatedTrainer(max_rounds=1, enable_progress_bar=False)
    trainer.fit(model, data, algorithm())
    own, shared = load_file(export_models(trainer, "m", compact=True)["a"]), load_file("m/shared/global.safetensors")
    assert "body.0.weight" in shared.keys() - own.keys()
    torch.testing.assert_close(shared | own, trainer.client_state_dict("a"), rtol=0, atol=0)


def test_a_wrapped_network_keeps_its_keys_and_an_untraceable_one_is_refused():
    class Branching(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs if inputs.sum() > 0 else -inputs)

    data = FederatedDataModule.from_clients({"a": TensorDataset(torch.randn(6, 3), torch.arange(6) % 2)})
    trainer, network = FederatedTrainer(max_rounds=1), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    trainer.fit(SplitModel(network, head=["1"]), data, FedPer())
    network.load_state_dict(load_file(export_models(trainer, "m", programs=True)["a"]))
    torch.testing.assert_close(torch.export.load("m/a.pt2").module()(torch.eye(3)), network(torch.eye(3)))
    trainer.fit(SplitModel(nn.Sequential(Branching(3, 3), nn.Linear(3, 2)), head=["1"]), data, FedPer())
    with pytest.raises(ValueError, match="export without `programs`"):
        export_models(trainer, "other", programs=True)
    assert not Path("other").exists()


def test_hostile_ids_stay_inside_the_folder():
    write_visits("visits.csv", sites=[*HOSTILE, "A", "a", "shared"], count=10)
    trainer = run(f"fit {TABLE} --data.exact_columns [site] --trainer.run_dir a").trainer
    run("export --config a --output out/m")
    assert [path.name for path in Path("out").iterdir()] == ["m"]
    files = json.loads(Path("out/m/manifest.json").read_text())["clients"]
    assert len({name.lower() for name in files.values()}) == 8
    for client in HOSTILE:
        torch.testing.assert_close(load_file(f"out/m/{files[client]}"), trainer.client_state_dict(client))


def test_another_runs_export_is_replaced_only_when_asked():
    run(f"fit {TINY} --trainer.run_dir a")
    run(f"fit {TINY} --data.num_clients 2 --trainer.run_dir b")
    run("export --config a --output m")
    run("export --config a --output m")
    with pytest.raises(FileExistsError, match=r"other files, such as 0\.safetensors"):
        run("export --config a --output m --clients [1]")
    assert len(json.loads(Path("m/manifest.json").read_text())["clients"]) == 4
    with pytest.raises(FileExistsError, match="overwrite"):
        run("export --config b --output m")
    with pytest.raises(KeyError, match="no client '9'"):
        run("export --config b --output m --clients [9] --overwrite true")
    run("export --config b --output m --overwrite true")
    assert sorted(path.name for path in Path("m").glob("*.safetensors")) == ["0.safetensors", "1.safetensors"]
