"""An export predicts as its run does, with nothing beside it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import APFL, Ditto, FedPer, FedProto, Local
from plfed.data import HuggingFace, ImageFolder, Shakespeare, Table
from plfed.export import export_models, load_export, write_predictions
from plfed.models import CNN, LSTM, MLP, SplitModel
from tests.cli.helpers import TABLE, assert_as_written, rows, run, write_visits

FIXTURE = Path(__file__).parents[1] / "fixtures/export-format-2"


def fit(model, data, algorithm=FedPer, **options):
    trainer = FederatedTrainer(2, accelerator="cpu", enable_progress_bar=False, enable_checkpointing=False, **options)
    trainer.fit(model, data, algorithm())
    return trainer


def visits(label="outcome", **options):
    write_visits("train/visits.csv", count=12)
    write_visits("new", seed=1, count=2)
    return Table("train/visits.csv", label, "site", **options)


def pictures():
    rng = np.random.RandomState(0)
    for name in [f"train/{c}/{kind}/{n}" for c in "ab" for kind in ("cat", "dog") for n in range(2)] + [
        "new/x",
        "new/y",
    ]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.randint(0, 4096, (16, 16), np.uint16)).save(f"{name}.png")
    return ImageFolder("train", grayscale=True, pixel_range=(0, 4095))


def reviews(**options):
    lines = [f'{"ab"[row % 2]}\t"A {["bad", "good"][row // 2 % 2]} film\t{row // 2 % 2}' for row in range(12)]
    Path("train/r.tsv").write_text("\n".join(["who\tsentence\tlabel", *lines]))
    Path("train/vectors.txt").write_text("bad 1 2\ngood 3 4\n")
    Path("new").write_text("a good day\nbad\n")
    return HuggingFace("train/r.tsv", client_column="who", tokenizer=str.split, **options)


def speeches():
    Path("train/play.txt").write_text("a:\nTo be, or not to be.\n\nb:\nThat is the question.\n")
    Path("new").write_text("To b\n")
    return Shakespeare("train/play.txt", window=4)


def arrays(targets):
    np.save("new.npy", np.eye(3))
    return FederatedDataModule.from_clients({"a": TensorDataset(torch.linspace(-1, 1, 18).view(6, 3), targets)})


class Sigmoid(ClientModule):
    """Predicts probabilities, from inputs that a hook and a random, unsaved projection have changed."""

    def build(self, info):
        self.body, self.head = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
        self.register_buffer("projection", torch.randn(3, 3), persistent=False)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] @ self.projection, *batch[1:])

    def loss(self, output, target):
        return nn.functional.binary_cross_entropy(output, target)


LABELS = torch.tensor([[1.0, 1], [0, 1], [0, 0]] * 2)
CASES = {
    "table": lambda: (fit(MLP([4], batch_norm=True, class_weights="balanced"), visits()), None),
    "amounts": lambda: (fit(MLP([4]), visits("age"), precision="64-true"), None),
    "own scales": lambda: (fit(MLP([4]), visits(scaling="client")), None),
    "prototypes": lambda: (fit(MLP([4]), visits(), FedProto), None),
    "images": lambda: (fit(CNN(), pictures()), "b"),
    "words": lambda: (fit(LSTM(2, 2), reviews(vectors="train/vectors.txt")), "b"),
    "characters": lambda: (fit(LSTM(2, 2), speeches()), "b"),
    "several labels": lambda: (fit(MLP([4]), arrays(LABELS)), None),
    "own module": lambda: (fit(Sigmoid(), arrays(LABELS[:, :1]), seed=3), None),
}


@pytest.fixture(autouse=True)
def folder_of_training_data():
    Path("train").mkdir()


@pytest.mark.parametrize("case", CASES)
def test_an_export_alone_predicts_as_its_run(case, monkeypatch):
    monkeypatch.setattr(Sigmoid, "__module__", "tests.export.test_loading")
    trainer, client = CASES[case]()
    inputs = "new" if Path("new").exists() else "new.npy"
    write_predictions(trainer, client, inputs, "run.csv")
    export_models(trainer, "m", compact=True)
    shutil.rmtree("train"), shutil.rmtree("runs")
    assert_as_written(load_export("m", trust_code=case == "own module").predict(inputs, client), "run.csv")


def test_probabilities_are_those_of_the_model():
    for model, targets in [(Sigmoid(), LABELS[:, :1]), (MLP([4]), LABELS)]:
        export_models(fit(model, arrays(targets)), "m", overwrite=True)
        export = load_export("m", model)
        outputs, predicted = export.outputs("a", torch.eye(3)), export.predict("new.npy")
        chances = outputs[:, 0] if isinstance(model, Sigmoid) else outputs[:, 1].sigmoid()
        assert [row["p_1"] for row in predicted] == pytest.approx(chances.tolist())
    assert [row["prediction"] for row in predicted] == [
        "; ".join(np.array(["0", "1"])[row]) for row in (outputs > 0).numpy()
    ]


def test_the_command_carries_columns_through_and_warns_of_what_is_new(caplog):
    write_visits("visits.csv")
    save_file(MLP([8], input_shape=[3], num_classes=2).state_dict(), "start.safetensors")
    run(f"fit {TABLE} --model.weights start.safetensors --data.missing_values [-999] --trainer.run_dir a")
    run("export --config a --output m")
    shutil.rmtree("a"), Path("visits.csv").unlink(), Path("start.safetensors").unlink()
    Path("new.csv").write_text("no;site;age;unit;input\n007;south;4500;a;x\n=1;north;-999;icu;y\n;east;;;\n")
    run("predict --export m --input new.csv --keep [no,input] --output p.csv")
    assert [list(row.values())[:4] for row in rows("p.csv")] == [
        ["south", "2", "007", "x"],
        ["north", "3", "'=1", "y"],
        ["east", "4", "", ""],
    ]
    far, gap, unseen = (record.getMessage() for record in caplog.records if "new.csv" in record.getMessage())
    assert "row 2: column 'age' holds '4500', far outside the training range of about" in far and "more row" not in far
    assert "row 3: column 'age' holds '-999', a gap" in gap and "row 3: column 'unit' holds 'icu'" in unseen
    for options, message in [("--keep id", "no column 'id'"), ("--data.batch_size 1", "needs none")]:
        with pytest.raises(ValueError, match=message):
            run(f"predict --export m --input new.csv {options}")
    with pytest.raises(KeyError, match="no client 'null'"):
        run("predict --export m --input new.csv --client null")


def test_each_site_is_read_in_its_own_format():
    Path("train/de.csv").write_text("v;y\n1.000,5;0\n3.000,5;1\n")
    Path("train/uk.csv").write_text("v,y\n1000.5,0\n3000.5,1\n")
    export_models(fit(MLP([4]), Table("train", "y", test_fraction=0)), "m")
    export = load_export("m")

    def chance(text, client, **options):
        Path(f"{client}.csv").write_text(f"v\tnote\n{text}\tx\n")
        return export.predict(f"{client}.csv", **options)[0]["p_1"]

    assert chance("2.500", "de") == chance("2500", "de") != chance("2.5", "de")
    assert chance("2.500", "uk") == chance("2.5", "uk")
    assert chance("2.500", "uk", input_format={"decimal": ","}) == chance("2500", "uk")


def test_a_table_of_texts_names_its_clients():
    export_models(fit(LSTM(2, 2), reviews()), "m")
    export, records = (
        load_export("m"),
        [{"who": "b", "id": 1, "sentence": "bad"}, {"who": "a", "id": 2, "sentence": ""}],
    )
    Path("new.jsonl").write_text("\n".join(map(json.dumps, records)))
    first, second = export.predict("new.jsonl", keep="id")
    assert (first["id"], second["client"]) == ("1", "a")
    assert first["p_1"] == pytest.approx(export.predict("new", "b")[1]["p_1"])


@pytest.mark.parametrize("algorithm", [FedPer, Ditto, APFL, Local])
def test_an_export_of_one_client_holds_nothing_of_the_others(algorithm):
    trainer = fit(MLP([4]), visits(scaling="client"), algorithm)
    export_models(trainer, "m", ["north"])
    stored = b"".join(file.read_bytes() for file in Path("m").rglob("*.*"))
    assert trainer.client_state_dict("north")["head.0.weight"].numpy().tobytes() in stored
    for other in ("south", "east"):
        assert other.encode() not in stored
        assert trainer.client_state_dict(other)["head.0.weight"].numpy().tobytes() not in stored
    with pytest.raises(KeyError, match="no client 'south'"):
        load_export("m").predict("new")


def test_a_module_made_of_objects_is_passed_in():
    def network(activation):
        return SplitModel(nn.Sequential(nn.Linear(3, 3), activation, nn.Linear(3, 2)), head="2")

    trainer = fit(network(nn.ReLU()), arrays(torch.arange(6) % 2))
    export_models(trainer, "m")
    with pytest.raises(ValueError, match=r"model=\.\.\."):
        load_export("m").model("a")
    torch.testing.assert_close(
        load_export("m", network(nn.ReLU())).model("a").state_dict(), trainer.client_state_dict("a")
    )
    with pytest.raises(ValueError, match="other layers"):
        load_export("m", network(nn.Tanh())).model("a")


def test_a_study_and_an_algorithms_name(capsys):
    write_visits("visits.csv", count=10)
    grid = "--grid '{model.lr: [0, 0.5]}' --data.val_fraction 0.3"
    run(f"compare {TABLE} --algorithms [FedAvg] --seeds [4] {grid} --metric loss --output s")
    run("export --study s --algorithm FedAvg --output m")
    assert load_export("m").manifest["model"]["init_args"]["lr"] == 0.5
    with pytest.raises(ValueError, match="takes one of: FedAvg"):
        run("export --config s --algorithm Ditto")
    with pytest.raises(ValueError, match=r"seeds are \[4\]"):
        run("export s --trainer.seed 0")


def test_a_cross_validation_names_a_fold_to_export():
    write_visits("visits.csv", count=10)
    run(f"compare {TABLE} --algorithms [FedAvg] --folds 2 --output s")
    with pytest.raises(ValueError, match="a model for each fold") as refusal:
        run("export s")
    run(f"export {str(refusal.value).split('`')[-2]} --output m")
    assert Path("m/manifest.json").exists()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": 99}, ValueError, "Upgrade plfed"),
        ({"clients": {"north": "../north.safetensors"}}, ValueError, "outside it"),
        ({"clients": {"north": "manifest.json"}}, ValueError, "missing or damaged"),
        ({"model": {"class_path": "builtins.dict"}}, TypeError, "no LightningModule"),
        ({"model": {"class_path": "absent.Net"}}, ImportError, "working folder"),
    ],
)
def test_a_damaged_export_is_refused(change, error, message):
    shutil.copytree(FIXTURE, "m")
    Path("m/manifest.json").write_text(json.dumps(json.loads((FIXTURE / "manifest.json").read_text()) | change))
    with pytest.raises(error, match=message):
        load_export("m", trust_code=True).model("north")
    with pytest.raises(FileNotFoundError, match="Did you mean m"):
        load_export(".")


def test_a_stored_export_of_format_2_predicts_by_its_own_numbers():
    Path("new.csv").write_text("site,age,unit\nsouth,50,b\n")
    age, _ = json.loads((FIXTURE / "preprocessing.json").read_text())["columns"]
    weights = {key: value.double().numpy() for key, value in load_file(FIXTURE / "south.safetensors").items()}
    hidden = weights["body.1.weight"] @ [(50 - age["mean"]) / age["std"], 0, 1] + weights["body.1.bias"]
    home, ward = weights["head.0.weight"] @ hidden.clip(0) + weights["head.0.bias"]
    assert load_export(FIXTURE).predict("new.csv")[0]["p_ward"] == pytest.approx(1 / (1 + np.exp(home - ward)))
