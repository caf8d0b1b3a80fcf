"""Runs a round of each shipped config on small made-up data."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml

from plfed.cli import main
from tests.algorithms.catalogue import ALGORITHMS
from tests.cli.helpers import rows
from tests.data.samples import write_parquet

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"

ONE_ROUND = "--trainer.max_rounds 1 --trainer.participation 1 --trainer.accelerator cpu"
TWO_CLIENTS = "--data.root . --data.partition.num_clients 2"
IMAGES = f"{TWO_CLIENTS} --data.partition.classes_per_client 2 --model.hidden [4,4]"
TWO_CLASSES = f"{IMAGES} --data.classes [0,1]"
CLOTHES = f"{TWO_CLASSES} --data.new_clients 0"
CLOTHES_ALONE = f"{TWO_CLIENTS} --data.partition.classes_per_client 2 --data.classes [0,1] --data.new_clients 0"
CIFAR = f"{TWO_CLASSES} --model.channels [2,2]"
SKEWED = f"{TWO_CLIENTS} --data.partition.min_size 4 --data.partition.alpha 9"
SYNTHETIC = "--data.num_clients 4 --data.size_factor 1"
TWEETS = "--data.root tweets.csv --data.partition.num_clients 2 --model.hidden_size 4"


def paper(*names):
    return " ".join(f"fedrep/paper/{name}.yaml" for name in ("common", *names))


# The configs that are stacked, and the options that make them small.
FITS = {
    "fedrep/cifar10.yaml": CIFAR,
    "fedrep/linear.yaml": "",
    "fpfc/clusters.yaml": SYNTHETIC,
    "pfllib/fashion_mnist.yaml": f"{SKEWED} --model.hidden [4]",
    paper("cifar10"): CIFAR,
    paper("cifar100"): CIFAR,
    paper("femnist"): f"{IMAGES} --data.partition.classes_per_client 5 --data.new_clients 1",
    paper("sent140"): TWEETS,
}
LEADERBOARD, DIRICHLET = "leaderboard/shards.yaml", "leaderboard/dirichlet.yaml"
EVERY_ALGORITHM = "leaderboard/all.yaml"
STUDIES = {
    "ditto/robustness.yaml": f"{TWO_CLASSES} --data.partition.num_clients 5",
    LEADERBOARD: f"{TWO_CLIENTS} --data.classes [0,1]",
    f"leaderboard/label_skew.yaml {EVERY_ALGORITHM}": f"{CLOTHES_ALONE} --grid null",
    "leaderboard/label_skew.yaml leaderboard/unlike.yaml": f"{CLOTHES_ALONE} --grid null",
    "privacy/budgets.yaml": TWO_CLASSES,
    "privacy/compression.yaml": SKEWED,
    "pfedme/synthetic_linear.yaml": SYNTHETIC,
    "pfedme/synthetic_mlp.yaml": SYNTHETIC,
    **{paper("fashion_mnist", name): CLOTHES for name in ("table1", "table2", "figure5", "figure6")},
}
NATURAL_CLIENTS = {
    "leaderboard/writers.yaml": "--data.root femnist --data.partition.num_clients 1",
    "leaderboard/hospitals.yaml": "",
}
NEWCOMERS = "fedrep/paper/mnist.yaml"
UNLIKE = "fedtgp/table1.yaml"
HOSPITALS = "hospitals/heart.yaml"  # Planned in tests/study/test_hospitals.py.


def write_images(folder, shape, labels, *columns, **others):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), *shape), dtype=np.uint8)
    for split in ("train", "test"):
        write_parquet(Path(folder, f"{split}.parquet"), pixels, **dict.fromkeys(columns, labels), **others)


@pytest.fixture(autouse=True)
def made_up_data():
    for name in ("FashionMNIST", "MNIST"):
        write_images(name, (28, 28), [0, 1] * 10, "label")
    for name in ("CIFAR10", "CIFAR100"):
        write_images(name, (32, 32, 3), [0, 1] * 4, "label", "fine_label", image_column="img")
    write_images("femnist", (28, 28), [*range(10), *range(36, 46)] * 2, "character", writer_id=["a"] * 40)
    patients = "".join(f"{'ab'[i % 2]},train,{i % 3},{i % 5},{i},{i // 2 % 2}\n" for i in range(48))
    Path("heart.csv").write_text(f"hospital,split,cp,restecg,age,disease\n{patients}")
    Path("tweets.csv").write_text(
        "".join(f"{i % 2 * 4},{i},date,query,user{i // 50},word{i % 7}\n" for i in range(100))
    )


def run(command, configs, options):
    stacked = [f"--config={name}" for name in configs.split()]
    femnist = ["--data.root=femnist"] if "femnist" in configs else []
    return main([command, *stacked, *options.split(), *femnist])


def entries_of(study):
    return yaml.safe_load((CONFIGS / study).read_text())["algorithms"]


FURTHER = sorted(
    {f"fashion_mnist/{path.name}" for path in CONFIGS.glob("fashion_mnist/*")} - {*entries_of(LEADERBOARD)}
)


def test_no_config_is_left_out():
    shipped = {path.relative_to(CONFIGS).as_posix() for path in CONFIGS.rglob("*.yaml")}
    shipped -= {f"lora/{path.name}" for path in CONFIGS.glob("lora/*.yaml")}  # tests/pretrained runs each of them.
    stacked = " ".join([*FITS, *STUDIES, *NATURAL_CLIENTS]).split()
    assert shipped == {*stacked, *entries_of(LEADERBOARD), *FURTHER, NEWCOMERS, DIRICHLET, HOSPITALS, UNLIKE}


def test_the_leaderboard_has_every_algorithm_that_classifies():
    listed = set(re.findall(r"\w+", str(entries_of(EVERY_ALGORITHM))))
    assert {kind.__name__ for kind in ALGORITHMS} - listed == {"LinearFedRep"}


@pytest.mark.parametrize("config", NATURAL_CLIENTS)
def test_the_leaderboard_on_natural_clients(config):
    options = f"{NATURAL_CLIENTS[config]} {ONE_ROUND} --algorithms [PFedMac] --seeds 0 --grid null"
    run("compare", f"{EVERY_ALGORITHM} {config}", f"{options} --output s")
    assert [row["status"] for row in rows("s/table.csv")] == ["finished"]


def test_the_other_configs_for_fashion_mnist():
    options = f"{STUDIES[LEADERBOARD]} {ONE_ROUND} --algorithms [{','.join(FURTHER)}] --seeds 0 --output s"
    run("compare", LEADERBOARD, options)
    assert [row["status"] for row in rows("s/table.csv")] == ["finished"] * len(FURTHER)


@pytest.mark.parametrize("configs", FITS)
def test_a_run(configs):
    cli = run("fit", configs, f"{FITS[configs]} {ONE_ROUND}")
    assert cli.trainer.current_round == 1
    assert np.isfinite(cli.scores["test/personal/loss"])


@pytest.mark.filterwarnings("ignore:.*momentum")
@pytest.mark.parametrize("configs", STUDIES)
def test_a_study(configs):
    run("compare", configs, f"{STUDIES[configs]} {ONE_ROUND} --trainer.enable_checkpointing false --seeds 0 --output s")
    assert [row["status"] for row in rows("s/table.csv")] == ["finished"] * len(entries_of(configs.split()[-1]))


def test_the_table_of_unlike_models_on_its_first_two_members():
    options = f"{SKEWED} {ONE_ROUND} --data.classes [0,1] --algorithms [FedMRL] --trainer.enable_checkpointing false"
    run("compare", UNLIKE, f"{options} --seeds 0 --output s")
    assert [row["member"] for row in rows("s/FedMRL/seed-0/clients.csv")] == ["0", "1"]


def test_the_leaderboards_second_partition_replaces_that_of_its_entries():
    options = f"{TWO_CLIENTS} {ONE_ROUND} --algorithms [fashion_mnist/fedrep.yaml] --seeds 0 --output s"
    run("compare", f"{LEADERBOARD} {DIRICHLET}", options)
    partition = yaml.safe_load(Path("s/FedRep/seed-0/config.yaml").read_text())["data"]["init_args"]["partition"]
    assert (partition["class_path"].rpartition(".")[2], partition["init_args"]["alpha"]) == ("Dirichlet", 0.3)
    assert [row["status"] for row in rows("s/table.csv")] == ["finished"]


def test_digits_are_new_clients_of_a_run_on_clothes():
    run("fit", paper("fashion_mnist"), f"{CLOTHES} {ONE_ROUND} --trainer.run_dir run")
    run("adapt", f"run/config.yaml {NEWCOMERS}", f"{TWO_CLASSES} --output new")
    assert [row["epochs"] for row in rows("new/adaptation.csv")] == ["1", "2", "5", "10"]
    assert {row["client"] for row in rows("new/new_clients.csv")} == {"0", "1"}


def test_the_linear_figures_script(capsys):
    """Least squares on m < d samples misses 1 - m/d of the regressor's squared norm, which is k = 2, on average."""
    script = runpy.run_path(str(ROOT / "docs/examples/linear_fedrep.py"))
    script["main"](["--figures", "4", "--seeds", "1", "--rounds", "1"])
    local = [float(error) for error in capsys.readouterr().out.partition("Local:")[2].split()[:4]]
    assert local == pytest.approx([2 * (1 - m / 20) for m in (1, 2, 5, 10)], rel=0.15)
    assert Path("figures/fedrep-figure-4.png").exists()
