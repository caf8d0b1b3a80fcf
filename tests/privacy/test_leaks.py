"""A private run takes nothing from the data without noise, other than what was declared public."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from matplotlib.text import Text
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule
from plfed import algorithms as a
from plfed.data import LEAF, HuggingFace, ImageFolder, Table
from plfed.export import export_models
from plfed.models import LSTM, MLP, Linear, SplitModel
from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.study import compare, write_report
from tests.engine.support import Net, federation, fit, summary
from tests.privacy.test_guarantee import QUALIFY

pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:plfed")
KINDS = pytest.mark.parametrize("kind", [ClientPrivacy, SamplePrivacy])

EXTREME, MARKS = 987654, ("987654", "quillwort", "blighted", "zyzzyva")
LABEL = {"label": {"categories": ["low", "high"]}}
SCHEMA = {"area": {"low": 0, "high": 200}, "plant": {"categories": ["oak", "elm"]}, **LABEL}


def plant(marked=True):
    """A table in which one site has two odd rows, and a public list of words."""
    rows = [
        f"s{i % 3},{100 + i},{('oak', 'elm')[i % 2]},a tall tree,{('low', 'high')[i % 4 < 2]},train" for i in range(9)
    ]
    rows += [f"s{i},105,oak,a tree,low,test" for i in range(3)]
    odd = [f"s0,{EXTREME},quillwort,a zyzzyva,high,train", "s0,,,tree,blighted,train"]
    rows += odd if marked else ["s0,100,oak,a tree,low,train"]
    Path("plots.csv").write_text("\n".join(["site,area,plant,note,label,part", *rows]))
    Path("words.txt").write_text("a\ntree\ntall\n")


def table(**options):
    return Table("plots.csv", client_column="site", split_column="part", batch_size=None, **options)


def texts(**options):
    columns = {"client_column": "site", "input_column": "note", "tokenizer": str.split, "max_length": 3}
    return HuggingFace("plots.csv", **columns, batch_size=None, test_fraction=0, **options)


def marks_in(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    forms = {mark.encode(): mark for mark in MARKS} | {np.float32(EXTREME).tobytes(): "the extreme value"}
    found = {mark for path in files for form, mark in forms.items() if form in path.read_bytes()}
    tensors = [
        own for path in files if path.suffix == ".safetensors" for own in safetensors.torch.load_file(path).values()
    ]
    return found | {"a huge weight" for tensor in tensors if tensor.abs().max() > EXTREME / 1000}


def algorithms(kind):
    brief = {"PFedMe": {"steps": 1}, "PFedMac": {"steps": 1}, "FedRep": {"head_epochs": 1}}
    brief |= {name: {"finetune_epochs": 1} for name in ("FedAvgFT", "FedBABU")}
    return [getattr(a, name)(**brief.get(name, {})) for name in sorted(QUALIFY[kind])]


def normed():
    return Net(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), nn.Linear(4, 2)).float()


def test_the_search_finds_the_marks_where_nothing_hides_them():
    plant()
    export_models(fit(Linear(lr=1e-9), table(ignore_columns=["note"]), a.FedAvg(), 1), "export/table")
    export_models(fit(LSTM(4, 4), texts(), a.FedAvg(), 1), "export/texts")
    assert marks_in("export") >= {"quillwort", "blighted", "zyzzyva"}


@KINDS
def test_no_export_holds_a_planted_cell_or_word(kind):
    plant()
    for algorithm in algorithms(kind):
        sources = {"table": (normed(), table(schema=SCHEMA))}
        if not isinstance(algorithm, a.FedBN):  # It needs a normalisation layer.
            sources["texts"] = LSTM(4, 4), texts(schema=LABEL, vocabulary="words.txt")
        for name, (model, data) in sources.items():
            trainer = fit(model, data, algorithm, 1, privacy=kind(noise_multiplier=0.01, noise_seed=0), barebones=True)
            export_models(trainer, folder := f"{type(algorithm).__name__}-{name}", ["s1"])
            assert not marks_in(folder), folder


def with_adapters():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["0"])
    network = peft.get_peft_model(nn.Sequential(nn.Linear(3, 2)), config)
    network.add_adapter("personal", config)
    network.base_model.set_adapter(["default", "personal"])
    return SplitModel(network, "*.personal"), table(schema=SCHEMA), a.FedDPA()


def of_low_rank():
    data = table(schema={name: SCHEMA[name] for name in ("area", "plant")}, label_column="area")
    return Linear(rank=1, bias=False, input_shape=[2], num_targets=1), data, a.LinearFedRep(init="random")


@pytest.mark.parametrize("parts", [with_adapters, of_low_rank])
def test_nor_does_that_of_an_algorithm_with_a_model_of_its_own(parts):
    plant()
    export_models(fit(*parts(), privacy=ClientPrivacy(noise_multiplier=0.01, noise_seed=0)), "export", ["s1"])
    assert not marks_in("export")
    with pytest.raises(ValueError, match="does not declare that it qualifies"):
        fit(*parts(), privacy=SamplePrivacy(noise_multiplier=1))


@pytest.mark.parametrize("options", [{"programs": True}, {"format": "ckpt"}, {"compact": True}], ids=str)
def test_nor_does_one_in_another_format(options):
    plant()
    trainer = fit(MLP([3]), table(schema=SCHEMA), a.FedPer(), 1, privacy=SamplePrivacy(noise_multiplier=4))
    assert export_models(trainer, "export", **options)
    assert not marks_in("export")


@KINDS
def test_no_report_holds_a_planted_cell_or_a_count_of_labels(kind, monkeypatch):
    def read(figure, path):
        drawn.extend(text.get_text() for text in figure.findobj(Text))
        return b""

    drawn = []
    monkeypatch.setattr("plfed.study.report.save", read)
    plant()
    options = {"max_rounds": 1, "accelerator": "cpu", "privacy": kind(noise_multiplier=0.01, noise_seed=0)}
    study = compare(normed, table(schema=SCHEMA), algorithms(kind), 0, "study", **options)
    assert len(study.table) >= len(QUALIFY[kind])
    page = Path(write_report("study")).read_text()
    assert "FedRep" in drawn
    assert not [mark for mark in MARKS for text in (page, *drawn) if mark in text]
    assert not {"low", "high"} & set(drawn)
    assert "does not cover the scores" in page


class Sized(ClientModule):
    def build(self, info):
        self.body, self.head = nn.Identity(), nn.Linear(info.input_shape[0], info.num_classes)


@KINDS
@pytest.mark.parametrize("source", [table, texts])
def test_beside_its_weights_an_export_is_the_same_with_or_without_the_odd_rows(source, kind):
    """The counts of the classes differ too."""
    found = []
    for marked in (True, False):
        plant(marked)
        model, data = (
            (Sized(), table(schema=SCHEMA))
            if source is table
            else (LSTM(4, 4), texts(schema=LABEL, vocabulary="words.txt"))
        )
        export_models(fit(model, data, a.FedAvg(), 1, privacy=kind(noise_multiplier=4)), f"{marked}", ["s1"])
        found.append({path.name: json.loads(path.read_text()) for path in Path(f"{marked}").glob("*.json")})
        del found[-1]["manifest.json"]["run"]
    assert found[0] == found[1]


@KINDS
def test_a_table_without_a_schema_is_refused_with_an_example_that_works_and_holds_no_cell(kind):
    plant()
    run = partial(fit, Linear(), algorithm=a.FedAvg(), rounds=1, privacy=kind(noise_multiplier=4))
    with pytest.raises(ValueError, match=r"^Table cannot be used .*`--data\.schema`") as refused:
        run(table(ignore_columns=["note"]))
    message = str(refused.value)
    assert not [cell for cell in (*MARKS, "oak") if cell in message]
    example = json.loads(message[message.index("{") : -1])
    assert example.keys() == SCHEMA.keys()
    Path("schema.json").write_text(json.dumps(example | LABEL))
    assert run(table(schema="schema.json")).current_round == 1


def images(**options):
    for name in (f"images/{site}/{label}/{number}.png" for site in "st" for label in "ab" for number in range(2)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 2, 3), 200, np.uint8)).save(name)
    return ImageFolder("images", **options)


def named(**options):
    Path("leaf.json").write_text(json.dumps({"user_data": {"u": {"x": [[0.0]] * 6, "y": ["a", "b"] * 3}}}))
    return LEAF("leaf.json", **options)


@pytest.mark.parametrize(
    ("source", "public"),
    [
        (texts, {"schema": LABEL, "vocabulary": "words.txt"}),
        (images, {"class_names": ["b", "a", "c"], "image_size": 2}),
        (named, {"class_names": ["b", "a", "c"]}),
    ],
)
def test_words_classes_and_sizes_must_each_be_declared(source, public):
    plant()
    model = partial(LSTM, 4, 4) if source is texts else Linear
    run = partial(fit, algorithm=a.FedAvg(), rounds=1, privacy=ClientPrivacy(noise_multiplier=4))
    for lacking in public:
        with pytest.raises(ValueError, match=f"from the clients' data, without noise.*`{lacking}`"):
            run(model(), source(**{name: value for name, value in public.items() if name != lacking}))
    run(model(), data := source(**public))
    assert list(data.class_names) == public.get("class_names", ["low", "high"])


def test_statistics_that_a_data_module_of_ones_own_fits_are_refused():
    class Own(FederatedDataModule):
        def load_clients(self):
            return federation().load_clients()

        def fit_preprocessing(self):
            self.mean = self.clients.train["c0"].tensors[0].mean()

    with pytest.raises(ValueError, match=r"^Own cannot be used .* `fit_preprocessing`"):
        fit(Net(), Own(), a.FedAvg(), privacy=ClientPrivacy(noise_multiplier=4))


def labelled(*labels, **options):
    sets = {str(k): TensorDataset(torch.ones(len(own), 2), torch.as_tensor(own)) for k, own in enumerate(labels)}
    return FederatedDataModule.from_clients(sets, **options)


@KINDS
def test_a_model_may_not_count_the_labels(kind):
    data, privacy = labelled([0, 0, 1], [0, 1]), kind(noise_multiplier=4)
    with pytest.raises(ValueError, match=r"^Linear cannot be used .* counts the clients' labels"):
        fit(Linear(class_weights="balanced"), data, a.FedAvg(), privacy=privacy)
    assert fit(Linear(), data, a.FedAvg(), 1, privacy=privacy).current_round == 1


@pytest.mark.parametrize(("kind", "odd"), [(ClientPrivacy, [5, 5]), (SamplePrivacy, [5, 0])])
def test_the_number_of_classes_may_not_give_one_member_away(kind, odd):
    run = partial(fit, algorithm=a.FedAvg(), rounds=1, privacy=kind(noise_multiplier=4))
    with pytest.raises(ValueError, match=r"the one .* that has the largest label"):
        run(Linear(), labelled([0, 1], odd))
    for model, data in [
        (Linear(num_classes=6), labelled([0, 1], odd)),
        (Linear(), labelled([0, 1], odd, num_classes=6)),
        (Linear(), labelled([0, 5], odd)),
    ]:
        trainer = run(model, data)
        assert len(trainer.global_state_dict()["head.0.bias"]) == 6
    trainer.adapt(Linear(), labelled([0, 1, 5]), verbose=False)  # By now that number is public.
    assert len(dict(trainer.client_state_dicts(new=True))["0"]["head.0.bias"]) == 6


def test_a_model_is_not_built_for_the_shape_of_one_sample():
    data = FederatedDataModule.from_clients({"a": [(torch.ones(2), 0)] * 2, "b": [(torch.ones(1, 2), 0)]})
    with pytest.raises(ValueError, match="the samples differ in shape"):
        fit(MLP([2]), data, a.FedAvg(), privacy=SamplePrivacy(noise_multiplier=4))


def test_delta_follows_the_number_of_samples_and_a_large_one_is_refused():
    for size, delta in [(5_000, 1e-5), (5_001, 1e-6), (100_000, 1e-7)]:
        data = labelled(*[torch.arange(size) % 2] * 2)
        assert (
            summary(fit(Linear(), data, a.FedAvg(steps=1), 1, privacy=SamplePrivacy(noise_multiplier=0)))["delta"]
            == delta
        )
    for privacy in (SamplePrivacy(delta=1e-5, noise_multiplier=4), ClientPrivacy(delta=0.5, noise_multiplier=4)):
        with pytest.raises(ValueError, match="given away whole"):
            fit(Linear(), data, a.FedAvg(), privacy=privacy)


class WarmedUp(Net):
    interval = "step"

    def configure_optimizers(self):
        optimizer, steps = torch.optim.SGD(self.parameters(), lr=0.5), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": self.interval}}


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_no_clients_size_sets_the_schedule_of_the_others(interval):
    """Replacing one of K clients moves the noiseless model by at most 2C/K, or the run is refused."""
    model, refused = WarmedUp(), set()
    model.interval = interval

    def shared(algorithm, size):
        privacy = ClientPrivacy(0.5, noise_multiplier=0)
        trainer = fit(model, federation((*[4] * 7, size)), algorithm, 1, privacy=privacy, barebones=True)
        return torch.cat([torch.zeros(1), *map(torch.flatten, trainer.global_state_dict().values())])

    for algorithm in (a.FedAvg(), a.FedProx(), a.Ditto(), a.PFedMe(), a.PerFedAvg(), a.APFL()):
        try:
            assert (shared(algorithm, 4) - shared(algorithm, 200)).norm() <= 2 * 0.5 / 8
        except ValueError:
            refused.add(type(algorithm).__name__)
    assert refused <= {"PFedMe", "PerFedAvg", "APFL"}


@KINDS
def test_a_module_cannot_read_the_runs_scores(kind):
    class Following(Net):
        def training_step(self, batch, batch_idx):
            return self.trainer.callback_metrics.get("loss", 1) * super().training_step(batch, batch_idx)

    with pytest.raises(ValueError, match="callback_metrics"):
        fit(Following(), federation(), a.FedAvg(), privacy=kind(noise_multiplier=4))


def test_under_client_privacy_an_export_holds_only_the_clients_that_are_named():
    trainer = fit(Net(), federation(), a.FedAvgFT(finetune_epochs=1), 1, privacy=ClientPrivacy(noise_multiplier=4))
    assert not export_models(trainer, "shared")
    assert not any(b'"c1"' in path.read_bytes() for path in Path("shared").rglob("*.json"))
    assert list(export_models(trainer, "one", ["c1"])) == ["c1"]
