"""A stored folder's code runs only on request."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from plfed.export import load_export
from tests.cli.helpers import TABLE, run, write_visits

LAYERS = """
open("imported", "w").close()
from plfed.callbacks import Callback
from plfed.models import MLP

class Net(MLP): ...
class Watch(Callback): ...
def split(text): return text.split()
"""


@pytest.fixture(autouse=True)
def module_that_leaves_a_mark():
    Path("their_layers.py").write_text(LAYERS)
    write_visits("visits.csv", count=5)
    yield
    sys.modules.pop("their_layers", None)


def rewrite(file, change):
    contents = yaml.safe_load(Path(file).read_text())
    change(contents)
    Path(file).write_text(json.dumps(contents) if file.endswith(".json") else yaml.safe_dump(contents))


def own_model(stored):
    stored["model"]["class_path"] = "their_layers.Net"


def assert_refused(command, capsys):
    with pytest.raises((SystemExit, ValueError)) as refusal:
        run(command)
    assert "--trust_code true" in capsys.readouterr().err + str(refusal.value), command
    assert not list(Path().rglob("imported")), command


def test_every_command_that_opens_a_run_asks_first(capsys):
    run(f"fit {TABLE} --trainer.max_rounds 1 --trainer.run_dir a")
    shutil.copy("a/config.yaml", "mine.yaml")
    rewrite("a/config.yaml", lambda config: (own_model(config), config.update(trust_code=True)))
    for command in ("validate", "test", "predict", "export", "adapt", "fit", "partition", "compare"):
        assert_refused(f"{command} --config a", capsys)
    for command in ("test --ckpt_path a", "test --trainer.run_dir a", "adapt --config mine.yaml --ckpt_path a"):
        assert_refused(command, capsys)
    assert_refused(f"compare {TABLE} --algorithms [Local,a/config.yaml]", capsys)
    for step in ("--trust_code true", "--model their_layers.Net"):
        assert type(run(f"test --config a {step}").model).__name__ == "Net"


def test_wherever_a_config_names_code(capsys):
    run(f"fit {TABLE} --trainer.max_rounds 1 --trainer.run_dir a")
    original = Path("a/config.yaml").read_text()
    Path("a/other.yaml").write_text("callbacks: their_layers.Watch")
    remote = {"class_path": "plfed.models.TransformersModel", "init_args": {"name": "a", "trust_remote_code": True}}
    for change in (
        {"trainer": {"callbacks": [{"class_path": "their_layers.Watch"}]}},
        {"trainer": "other.yaml"},
        {"model": "their_layers.Net"},
        {"model": remote},
        {"optimizer": "builtins.print"},
        {"optimizer": "plfed.utils.atomic.sync_folder"},
        {"data": {"class_path": "HuggingFace", "init_args": {"path": "a.csv", "tokenizer": "their_layers.split"}}},
    ):
        Path("a/config.yaml").write_text(yaml.safe_dump(yaml.safe_load(original) | change))
        assert_refused("test --config a", capsys)


@pytest.mark.usefixtures("no_report")
def test_a_study_asks_and_a_config_of_the_users_own_does_not(capsys):
    command = f"compare {TABLE} --trainer.max_rounds 1 --algorithms [Local] --seeds [0] --output s"
    run(command)
    rewrite("s/Local/seed-0/config.yaml", own_model)
    run("report s")
    assert_refused("export s", capsys)
    with pytest.raises(FileExistsError, match="other settings"):
        run(command)
    assert not Path("imported").exists()
    Path("config.yaml").write_text("model: their_layers.Net")
    for _ in range(2):
        assert not run(f"compare --config config.yaml {command.removeprefix('compare')}2").failed


def test_an_export_asks_for_its_model_its_arguments_and_its_tokenizer(capsys):
    run(f"fit {TABLE} --trainer.max_rounds 1 --trainer.run_dir a")
    run("export --config a --output m")
    shutil.copytree("m", "nested"), shutil.copytree("m", "words")
    rewrite("m/manifest.json", own_model)
    inner = {"class_path": "plfed.models.SplitModel", "init_args": {"network": {"class_path": "their_layers.Net"}}}
    rewrite("nested/manifest.json", lambda manifest: manifest.update(model=inner))
    words = {"kind": "words", "tokenizer": "their_layers.split"}
    rewrite("words/preprocessing.json", lambda described: described.update(reader=words))
    for folder in ("m", "nested", "words"):
        assert_refused(f"predict --export {folder} --input visits.csv", capsys)
    run("predict --export m --input visits.csv --trust_code true --output p.csv")
    assert type(load_export("m", trust_code=True).model("north")).__name__ == "Net"
