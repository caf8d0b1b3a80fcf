"""A rule, or a model around a body, reaches an export and its traced program."""

import pytest
import torch
from torch.utils.data import TensorDataset

from plfed.cli import main
from plfed.export import export_models, load_export

BODY = "--model.body MLP --model.body.hidden [6]"


@pytest.mark.parametrize(
    "options",
    [
        *(f"--algorithm {name} --model MLP --model.hidden [6]" for name in ("FedProto", "KNNPer", "FedEM")),
        *(f"--algorithm {name} --model {name}Model {BODY}" for name in ("FENDA", "GPFL", "FedCP")),
    ],
    ids=lambda options: options.split()[1],
)
def test_an_export_predicts_as_the_run_does(options):
    small = "--data.partition.num_clients 4 --data.batch_size 200 --trainer.max_rounds 1 --trainer.accelerator cpu"
    trainer = main(["fit", *options.split(), *small.split()]).trainer
    export_models(trainer, "models", ["0", "3"], compact=True, programs=True, include_samples=True)
    pixels, export = torch.randint(17, (7, 1, 8, 8), generator=torch.Generator().manual_seed(0)), load_export("models")
    inputs = (pixels / 16 - 0.3) / 0.4
    for client in ("0", "3"):
        expected = trainer.predict(client, TensorDataset(pixels.byte()))
        for found in (export.outputs(client, inputs), torch.export.load(f"models/{client}.pt2").module()(inputs)):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
