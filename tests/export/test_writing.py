"""A folder holds what was asked for, and one whole export."""

import json
import os
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed import algorithms as a
from plfed.export import export_models, load_export
from plfed.models import MLP, GaussianModel, Linear
from plfed.privacy import ClientPrivacy
from plfed.utils.atomic import Staging
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.cli.helpers import TABLE, run, snapshot, write_visits

INPUTS = torch.randn(3, 10, 3, generator=torch.Generator().manual_seed(0))
SITES = dict(zip(("north", "south", "east"), INPUTS, strict=True))


def fit(model, algorithm, targets=None, **options):
    targets = torch.arange(10) % 2 if targets is None else targets
    trainer = FederatedTrainer(1, accelerator="cpu", barebones=True, executor="loop", **options)
    data = FederatedDataModule.from_clients({site: TensorDataset(rows, targets) for site, rows in SITES.items()})
    trainer.fit(model, data, algorithm)
    return trainer


def stored(folder):
    return b"".join(snapshot(folder).values())


class Bare(ClientModule):
    """Its features are its inputs, so any that are stored can be found."""

    def __init__(self, body=None):
        super().__init__()
        self.body, self.head = body or nn.Identity(), nn.Linear(3, 2)


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_no_algorithm_exports_a_sample_or_another_client_unasked(kind):
    if kind is a.LinearFedRep:
        trainer = fit(Linear(rank=1, bias=False), kind(), INPUTS[0, :, :1])
    else:
        plain = kind in (a.KNNPer, a.FedProto, a.FedGH, a.FedEM, a.FedRoD)
        model = Bare(None if plain else nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        model = MLP([3]) if kind in AROUND else model
        if kind is a.FedCR:
            model = GaussianModel(model, 2, 3, 2)
        trainer = fit(AROUND[kind](model) if kind in AROUND else model, kind())
    if kind is a.KNNPer:
        with pytest.raises(ValueError, match="include_samples"):
            export_models(trainer, "m", ["north"])
        assert not Path("m").exists()
    export_models(trainer, "m", ["north"], include_samples=kind is a.KNNPer)
    held = stored("m")
    found = {site: sum(row.numpy().tobytes() in held for row in rows) for site, rows in SITES.items()}
    assert found == {"north": 10 * (kind is a.KNNPer), "south": 0, "east": 0}
    assert json.loads(Path("m/manifest.json").read_text())["holds"] == ["training samples"] * (kind is a.KNNPer)
    assert b"south" not in held and b"east" not in held


def test_neither_an_export_nor_a_report_holds_a_columns_extreme_cell(capsys):
    write_visits("visits.csv", count=10)
    header, *lines = Path("visits.csv").read_text().splitlines()
    Path("visits.csv").write_text("\n".join([header, *lines, *["north,987.25,a,home"] * 8]))
    for scaling in ("pooled", "client"):
        run(f"fit {TABLE} --data.scaling {scaling} --trainer.run_dir {scaling}")
        run(f"export --config {scaling} --output out/{scaling}")
        assert "it holds the columns' names, scales and categories" in capsys.readouterr().out
    run("report pooled --output out/report")
    assert b"987.25" not in stored("out")


@pytest.mark.parametrize("asks", [False, True])
def test_class_counts_are_exported_only_if_the_module_is_built_from_them(asks):
    class Built(Bare):
        def build(self, info):
            self.prior = info.targets.class_counts(2).tolist() if asks else None

    export_models(fit(Built(), a.FedAvg(), (torch.arange(10) < 3).long()), "m")
    export = load_export("m", Built())
    assert export.model("north").prior == export.manifest["info"]["targets"]["counts"] == ([21, 9] if asks else None)
    assert export.manifest["holds"] == ["the number of samples in each class"] * asks


def test_under_client_privacy_a_personal_model_leaves_by_name_alone():
    trainer = fit(MLP([3]), a.FedAvgFT(), privacy=ClientPrivacy(noise_multiplier=1.0))
    assert export_models(trainer, "m") == {}
    assert b"north" not in stored("m")
    torch.testing.assert_close(load_export("m").model("global").state_dict(), trainer.global_state_dict())
    trainer = fit(MLP([3]), a.FedPer(), privacy=ClientPrivacy(noise_multiplier=1.0))
    export_models(trainer, "part")
    with pytest.raises(ValueError, match="shared part of the model alone"):
        load_export("part").model("global")
    with pytest.raises(ValueError, match="only by name"):
        export_models(trainer, "other", format="ckpt")
    own = load_file(export_models(trainer, "other", ["north"])["north"])
    torch.testing.assert_close(own, trainer.client_state_dict("north"))


@pytest.mark.parametrize("step", ["fsync", "rename", "replace", "mkdir"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_at_each_step_leaves_the_earlier_export_working(step, killed, monkeypatch):
    earlier, later = (fit(MLP([3]), a.FedPer(), seed=seed) for seed in (0, 1))
    export_models(earlier, "m", ["north", "south"])
    Path("m/notes.txt").write_text("mine")
    before, real = snapshot("m"), getattr(os, step)
    for failing in count():
        calls = count()

        def failing_once(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, step, failing_once)
            if killed:
                patch.setattr(Staging, "close", lambda _: None)
            try:
                export_models(later, "m", ["south", "east"], overwrite=True)
                break
            except OSError:
                pass
        if killed:  # No mixture opens, and the next writer puts the earlier export back.
            assert not Path("m/manifest.json").exists() or step == "fsync" or before.items() <= snapshot("m").items()
            Staging(Path("m"), "manifest.json").close()
        assert snapshot("m") == before
        torch.testing.assert_close(load_export("m").state_dict("south"), earlier.client_state_dict("south"))
    assert failing and load_export("m").clients == ["south", "east"]
    assert not Path("m/north.safetensors").exists() and Path("m/notes.txt").exists()
    torch.testing.assert_close(load_export("m").state_dict("south"), later.client_state_dict("south"))


def test_only_an_export_is_ever_replaced():
    trainer = fit(MLP([3]), a.FedPer())
    export_models(trainer, "m", ["north"])
    Path("m/south.safetensors").write_text("mine")
    Path("outside.txt").write_text("mine")
    manifest = json.loads(Path("m/manifest.json").read_text())
    Path("m/manifest.json").write_text(json.dumps(manifest | {"programs": {"north": "../outside.txt"}}))
    before = snapshot(".")
    with pytest.raises(FileExistsError, match="not from an export"):
        export_models(trainer, "m", overwrite=True)
    assert snapshot(".") == before
    export_models(trainer, "m", ["east"], format="ckpt", overwrite=True)
    assert sorted(os.listdir("m")) == ["east.ckpt", "manifest.json", "preprocessing.json", "south.safetensors"]
    assert Path("outside.txt").exists()


def test_adapting_other_clients_does_not_replace_the_earlier_ones():
    for name, sites in {"visits": "abc", "first": "d", "second": "e"}.items():
        write_visits(f"{name}.csv", sites, count=10)
    run(f"fit {TABLE} --trainer.max_rounds 1 --trainer.run_dir a")
    run("adapt --config a --data.path first.csv --output new")
    before = snapshot("new")
    with pytest.raises(FileExistsError, match="overwrite"):
        run("adapt --config a --data.path second.csv --output new")
    assert snapshot("new") == before
    run("adapt --config a --data.path second.csv --output new --overwrite true")
    assert load_export("new/models").clients == ["e"]
