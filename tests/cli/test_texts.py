"""Names and ids stay text, a user's modules are found, and the list of commands needs no torch."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from plfed import __version__
from plfed.cli import FederatedCLI
from plfed.cli.settings import Settings
from plfed.cli.usage import COMMANDS
from tests.cli.helpers import run


def data_options(options):
    """The data's options, once they have been stored as a run's config and read back."""
    Path("stored.yaml").write_text(yaml.safe_dump(Settings.parse(options.split()).config))
    return Settings.read("stored.yaml").arguments("data")


def test_names_and_ids_are_not_read_as_numbers_or_truth_values():
    given = "path: t.csv, label_column: no, client_column: null, ignore_columns: [1e3, on], new_clients: [010, 7, 1.10]"
    Path("c.yaml").write_text(f"data: {{class_path: Table, init_args: {{{given}}}}}")
    found = data_options("--config c.yaml --data.feature_columns [yes,null,1_0] --data.missing_values=[off,-9]")
    names = ("label_column", "client_column", "ignore_columns", "new_clients", "feature_columns", "missing_values")
    expected = ["no", None, ["1e3", "on"], ["010", 7, "1.10"], ["yes", "null", "1_0"], ["off", -9]]
    assert [found[name] for name in names] == expected


def test_a_name_that_is_a_plain_number_must_be_quoted(capsys):
    with pytest.raises(SystemExit):
        run("fit --data Table --data.path t.csv --data.ignore_columns [2024]")
    assert "2024 is read as something else. Put it in quotes" in capsys.readouterr().err


def test_main_finds_modules_in_the_working_folder(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("nearby_data.py").write_text("from plfed.data import Digits\nclass Nearby(Digits): ...\n")
    with pytest.raises(SystemExit):
        run("fit --data nearby_data.Nearby --print_config")
    assert "class_path: nearby_data.Nearby" in capsys.readouterr().out


@pytest.mark.parametrize(("option", "shown"), [("--help", "predict"), ("--version", __version__)])
def test_help_and_version_import_no_torch(option, shown):
    command = [sys.executable, "-X", "importtime", "-m", "plfed", option]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2])
    assert (done.returncode, shown in done.stdout, "torch" in done.stderr) == (0, True, False)


def test_each_command_is_listed_by_its_docstring():
    assert {name: getattr(FederatedCLI, name).__doc__.partition("\n")[0] for name in COMMANDS} == COMMANDS
