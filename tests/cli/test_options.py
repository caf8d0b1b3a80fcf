import shlex
import sys
from pathlib import Path

import pytest
import yaml

from plfed.cli import console
from plfed.cli.parser import shipped_configs
from plfed.cli.settings import Settings
from tests.cli.helpers import run


@pytest.fixture
def printed(capsys):
    def print_config(options):
        with pytest.raises(SystemExit) as stop:
            run(f"fit {options} --print_config")
        assert stop.value.code == 0
        return yaml.safe_load(capsys.readouterr().out)

    return print_config


def test_configs_and_options_stack_from_left_to_right(printed):
    Path("a.yaml").write_text("trainer: {max_rounds: 5, seed: 1}\nalgorithm: {class_path: Ditto, init_args: {mu: 2}}")
    Path("b.yaml").write_text("trainer: {seed: 2}\nalgorithm: {init_args: {epochs: 3}}")
    found = printed("--trainer.max_rounds 9 -c a.yaml --config=b.yaml --trainer.participation 0.5")
    assert [found["trainer"][key] for key in ("max_rounds", "seed", "participation")] == [5, 2, 0.5]
    assert [found["algorithm"]["init_args"][key] for key in ("mu", "epochs")] == [2, 3]


def test_a_new_class_keeps_what_the_user_chose_and_none_of_the_old_defaults(printed):
    Path("full.yaml").write_text(yaml.safe_dump(printed("--model.lr 0.3 --algorithm FedProx --algorithm.mu 7")))
    change = "--model CNN --data Table --data.path x.csv --algorithm Ditto"
    assert printed(f"--config full.yaml {change}") == printed(f"{change} --model.lr 0.3")
    assert printed(change)["data"]["init_args"]["partition"]["class_path"].endswith("Natural")


def test_a_config_that_changes_the_class_keeps_its_own_arguments(printed):
    Path("a.yaml").write_text("algorithm: {class_path: Ditto, init_args: {mu: 7}}")
    found = printed("--algorithm FedProx --algorithm.mu 7 --algorithm.epochs 4 --config a.yaml")["algorithm"]
    assert (found["init_args"]["mu"], found["init_args"]["epochs"]) == (7, None)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")])
def test_yaml_as_people_save_it(printed, encoding, end):
    lines = ["# Zürich", "model:", "\xa0\xa0init_args:\xa0{lr: 1e-3}", "data:", "  class_path: Table", "  init_args:"]
    Path("a.yaml").write_bytes(end.join([*lines, "    path: Zürich.csv"]).encode(encoding))
    found = printed("--config a.yaml")
    assert (found["model"]["init_args"]["lr"], found["data"]["init_args"]["path"]) == (0.001, "Zürich.csv")


def test_a_section_that_is_commented_out_sets_nothing(printed):
    Path("a.yaml").write_text("trainer:\n  # seed: 1\nmodel:\n  class_path: MLP\n  init_args:  # lr: 1\n")
    assert printed("--config a.yaml") == printed("")


def test_a_sub_config_is_found_beside_its_config(printed):
    Path("settings").mkdir()
    Path("settings/model.yaml").write_text("class_path: Linear")
    Path("settings/all.yaml").write_text("model: model.yaml")
    assert printed("--config settings/all.yaml")["model"]["class_path"] == "plfed.models.Linear"


def test_shipped_configs_are_found_from_any_folder(printed):
    assert printed("--config configs/fedrep/cifar10.yaml") == printed("--config fedrep/cifar10.yaml")
    assert Settings.read("fedrep/cifar10.yaml").config["data"]["class_path"] == "plfed.data.CIFAR10"
    assert (shipped_configs() / "fedrep" / "cifar10.yaml").is_file()


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("--help", "compare"),
        ("fit --model.help MLP", "--model.hidden"),
        ("fit --algorithm.help=Ditto", "--algorithm.mu"),
        ("compare --help", "--grid"),
        ("report --help", "folder"),
    ],
)
def test_help(command, shown, capsys):
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert stop.value.code == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--algorithm FedRap", "no class FedRap. Give FedRep"),
        ("--model.hiden 3", "'hiden' is not accepted"),
        ("--trainer.max_rounds many", "trainer.max_rounds"),
        ("--trainer.participation 3", "`participation` is 3.0"),
        ("--data.partition Dirichlet --data.partition.alpha 0", "`alpha` is 0.0"),
        ("--trainer.callbacks EarlyStopping --trainer.callbacks.patience -1", "`patience` is -1"),
        ("--model tests.cli.own.OwnNet --model.width 0", "The width must be positive."),
        ("--optimizer SGD --optimizer.lr -1", "Invalid learning rate"),
        ("--optimizer.lr 0.1", "Name a class first"),
        ("--optimizer SGD --no_decay [biass]", "matches no parameter"),
        ("--data null", "`data` is empty"),
        ("--data Table", "required: path"),
        ("--data Table --data.path none.csv", "no file or folder none.csv"),
        ("--config none.yaml", "no config none.yaml"),
        ("--config tabs.yaml", "line 2 is not YAML"),
        ("--config twice.yaml", "line 3: `trainer` is given twice"),
        ("--config empty.yaml", "is empty"),
        ("--config list.yaml", "is not a config"),
        ("--config typo.yaml", "max_round"),
    ],
)
def test_bad_input_is_one_line(options, cause, monkeypatch, capsys):
    Path("tabs.yaml").write_text("trainer:\n\tseed: 1")
    Path("twice.yaml").write_text("trainer:\n  seed: 1\ntrainer:\n  max_rounds: 1")
    Path("empty.yaml").touch()
    Path("list.yaml").write_text("- 1")
    Path("typo.yaml").write_text("trainer: {max_round: 1}")
    monkeypatch.setattr(sys, "argv", ["plfed", "fit", *shlex.split(options)])
    monkeypatch.setattr("warnings.formatwarning", None)
    with pytest.raises(SystemExit) as stop:
        console()
    message = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.rstrip()
    assert stop.value.code
    assert message.startswith("Error: ") and cause in message
    assert "\n" not in message and "Namespace" not in message


def test_a_fault_in_the_users_code_keeps_its_traceback(monkeypatch):
    Path("trouble").touch()
    monkeypatch.setattr(sys, "argv", ["plfed", "fit", "--trainer.callbacks", "tests.cli.own.Accident"])
    monkeypatch.setattr("warnings.formatwarning", None)
    with pytest.raises(RuntimeError, match="on fire"):
        console()
