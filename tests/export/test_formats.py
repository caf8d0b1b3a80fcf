"""Models go back into a project: as checkpoints, programs, ONNX files, and predictions that are arrays."""

from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedPer, FedProto
from plfed.export import export_models, load_export, write_predictions
from plfed.models import MLP, SplitModel
from tests.cli.helpers import TABLE, rows, run, snapshot, write_visits

IMAGES = torch.randn(2, 6, 1, 4, 5, generator=torch.Generator().manual_seed(0))
MASKS = {"a": StackDataset(image=IMAGES[0], mask=IMAGES[0].gt(0).float())}
MASKS["b"] = StackDataset(image=IMAGES[1], mask=IMAGES[1].lt(0).float())


class Segmenter(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.Conv2d(width, 1, 1))
        self.example_input_array = torch.zeros(1, 1, 4, 4)

    def forward(self, image):
        return self.net(image)

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch["image"]), batch["mask"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "saved"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def fit(model, sites, algorithm=FedPer, **options):
    trainer = FederatedTrainer(2, accelerator="cpu", barebones=True)
    trainer.fit(model, FederatedDataModule.from_clients(sites, test=sites, **options), algorithm())
    return trainer


def by_onnx(path, *inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    feeds = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feeds)[0])


@pytest.mark.parametrize("form", ["ckpt", "onnx", "pt2"])
def test_a_projects_module_reproduces_predict_at_any_size(form):
    if form == "onnx":
        pytest.importorskip("onnxscript")
    trainer = fit(SplitModel(Segmenter(3)), MASKS)
    export_models(trainer, "m", **({"programs": True} if form == "pt2" else {"format": form}))
    for client in MASKS:
        for images in (IMAGES[0], IMAGES[1, :1].repeat(1, 1, 2, 3)):
            if form == "ckpt":
                module = Segmenter.load_from_checkpoint(f"m/{client}.ckpt", weights_only=True).eval()
                assert module.note == "saved"
                found = module(images)
            else:
                path = f"m/{client}.{form}"
                found = by_onnx(path, images) if form == "onnx" else torch.export.load(path).module()(images)
            torch.testing.assert_close(found, trainer.predict(client, TensorDataset(images)))
    assert not any(IMAGES[0, 0].numpy().tobytes() in contents for contents in snapshot("m").values())
    assert form != "onnx" or b"test_formats.py" not in Path("m/a.onnx").read_bytes()
    assert not trainer.predict("a", MASKS["a"]).allclose(trainer.predict("b", MASKS["a"]), atol=1e-2)


@pytest.mark.parametrize("options", ["--data.label_column age", "--algorithm FedProto"])
def test_a_ready_model_from_the_command_line_reproduces_predict(options):
    pytest.importorskip("onnxscript")
    write_visits("visits.csv", count=10)
    cli = run(f"fit {TABLE} {options} --trainer.run_dir a")
    inputs = torch.stack([row for row, _ in cli.datamodule.clients.train["south"]])
    expected = cli.trainer.predict("south", TensorDataset(inputs))
    run("export --config a --format onnx --clients [north,south] --output onnx")
    torch.testing.assert_close(by_onnx("onnx/south.onnx", inputs), expected)
    with pytest.raises(ValueError, match="for other programs"):
        load_export("onnx")
    if isinstance(cli.algorithm, FedProto):
        with pytest.raises(ValueError, match="a checkpoint cannot hold"):
            run("export --config a --format ckpt")
    else:
        run("export --config a --format ckpt")
        torch.testing.assert_close(MLP.load_from_checkpoint("models/south.ckpt").eval()(inputs), expected)


def test_a_module_that_is_built_from_the_data_is_refused_as_a_checkpoint():
    class Built(ClientModule):
        def build(self, info):
            self.body, self.head = nn.Linear(*info.input_shape, 2), nn.Linear(2, info.num_classes)

    trainer = fit(Built(), {"a": TensorDataset(IMAGES[0].flatten(1), torch.arange(6) % 2)})
    with pytest.raises(ValueError, match="in `build`"):
        export_models(trainer, "m", format="ckpt")


def test_a_program_takes_any_length_and_holds_no_samples_length():
    class Bag(ClientModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Embedding(9, 3), nn.Linear(3, 2)

        def forward(self, ids):
            return self.head(self.body(ids).mean(1))

    def padded(samples):
        ids, labels = zip(*samples, strict=True)
        return pad_sequence(list(ids), batch_first=True), torch.tensor(labels)

    texts = [(torch.arange(length) % 9, length % 2) for length in (137, 4, 1)]
    trainer = fit(Bag(), {"a": texts}, collate_fn=padded)
    export_models(trainer, "m", programs=True)
    program = torch.export.load("m/a.pt2")
    for text in texts:
        torch.testing.assert_close(program.module()(text[0][None]), trainer.predict("a", [text]))
    export = load_export("m", Bag())
    assert program.example_inputs[0][0].shape == (2, 8)
    assert export.info.input_shape == () and "input_shape" not in export.preprocessing


def test_masks_are_written_as_arrays_with_a_row_each():
    trainer = fit(SplitModel(Segmenter(3)), MASKS)
    with pytest.raises(ValueError, match="--output"):
        write_predictions(trainer)
    write_predictions(trainer, output="out/p.csv")
    assert [(row["client"], row["input"]) for row in rows("out/p.csv")] == [(c, str(i)) for c in "ab" for i in range(6)]
    write_predictions(trainer, "b", output="out/p.csv")
    written = np.stack([np.load(Path("out", row["prediction"])) for row in rows("out/p.csv")])
    np.testing.assert_array_equal(written, trainer.predict("b", TensorDataset(IMAGES[1])))
    assert len(snapshot("out")) == 1 + 6


def test_a_class_for_each_pixel_and_several_outputs_are_arrays_too():
    class Pixels(ClientModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 3, 1)

    class Several(Segmenter):
        def predict_step(self, batch, batch_idx):
            return {"logits": self(batch["image"]), "brightness": batch["image"].mean((1, 2, 3))}

    trainer = fit(Pixels(), {"a": TensorDataset(IMAGES[0], IMAGES[0, :, 0].round().clamp(-1, 1).long() + 1)})
    write_predictions(trainer, output="p.csv")
    classes = trainer.predict("a", TensorDataset(IMAGES[0])).argmax(1)
    np.testing.assert_array_equal(np.load(rows("p.csv")[2]["prediction"]), classes[2])
    write_predictions(fit(SplitModel(Several(2)), MASKS), "b", output="p.csv")
    with np.load(rows("p.csv")[2]["prediction"]) as arrays:
        assert arrays["logits"].shape == (1, 4, 5) and arrays["brightness"] == pytest.approx(IMAGES[1, 2].mean().item())


def test_a_loader_is_predicted_in_its_own_order():
    trainer, dataset = fit(SplitModel(Segmenter(3)), MASKS), TensorDataset(IMAGES[0])
    found = trainer.predict("a", DataLoader(dataset, batch_size=2, sampler=[4, 0, 3]))
    torch.testing.assert_close(found, trainer.predict("a", dataset)[[4, 0, 3]])
    with pytest.raises(TypeError, match="Give a dataset"):
        trainer.predict("a", DataLoader(dataset, collate_fn=list))
