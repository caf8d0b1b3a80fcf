import statistics
from pathlib import Path

import pytest

from plfed.cli.comparing import Configs
from plfed.cli.settings import Settings
from plfed.study.conducting import own_share
from plfed.study.planning import Scope, plan
from tests.cli.helpers import TINY, config, rows, run, scores, snapshot, summary

pytestmark = pytest.mark.usefixtures("no_report")
ACCIDENT = "--trainer.callbacks tests.cli.own.Accident --trainer.callbacks.round 2"


def table():
    return {row["algorithm"]: row for row in rows("s/table.csv")}


def finished():
    return sorted(path.parent.relative_to("s").as_posix() for path in Path("s").rglob("summary.json"))


def planned(algorithms, base="{}", **scope):
    trials = plan(Configs(Settings.read(base), algorithms), Scope([0], **scope), 0)
    return {str(trial).removesuffix(", seed 0"): config for trial, config in trials}


def test_a_study_is_its_fits_on_shared_data_with_students_interval(capsys):
    cli = run(f"compare {TINY} --algorithms '[Local, FedAvg]' --seeds '[0, 1, 2]' --output s")
    values = [summary(f"s/FedAvg/seed-{seed}")["test/personal/accuracy"] for seed in range(3)]
    row = table()["FedAvg"]
    assert float(row["test/personal/accuracy"]) == pytest.approx(statistics.mean(values))
    assert float(row["test/personal/accuracy_ci95"]) == pytest.approx(4.302653 * statistics.stdev(values) / 3**0.5)
    assert f" {100 * statistics.mean(values):.1f} " in capsys.readouterr().out
    assert not cli.failed

    def start(name, seed):
        initial = next(Path(f"s/{name}/seed-{seed}").rglob("initial.safetensors"))
        return summary(f"s/{name}/seed-{seed}")["fingerprint"], initial.read_bytes()

    assert start("Local", 1) == start("FedAvg", 1)
    assert all(a != b for a, b in zip(start("Local", 0), start("Local", 1), strict=True))
    run(f"fit {TINY} --algorithm FedAvg --trainer.seed 1 --trainer.run_dir alone")
    assert scores("alone") == scores("s/FedAvg/seed-1")


def test_a_failed_run_is_shown_and_later_resumed_while_finished_ones_are_skipped(capsys):
    command = f"compare {TINY} --algorithms [FedPer] --seeds [0,1] {ACCIDENT} --trainer.callbacks.seed 1 --output"
    Path("trouble").touch()
    assert run(f"{command} s").failed
    assert [table()["FedPer"][key] for key in ("status", "seeds", "failed")] == ["failed", "1", "1"]
    assert "FedPer failed with seed 1. RuntimeError: The <disk> is on fire." in capsys.readouterr().out
    kept, first_round = snapshot("s/FedPer/seed-0"), rows("s/FedPer/seed-1/metrics.csv")[0]
    Path("trouble").unlink()
    assert not run(f"{command} s").failed
    assert snapshot("s/FedPer/seed-0") == kept
    assert rows("s/FedPer/seed-1/metrics.csv")[0] == first_round  # Its seconds too: the round was not run again.
    run(f"{command} unbroken")
    assert scores("s/FedPer/seed-1") == scores("unbroken/FedPer/seed-1")


def test_more_rounds_continue_a_study_and_other_settings_are_refused():
    command = f"compare {TINY} --algorithms [Local] --seeds 0 --output s"
    run(command)
    before = snapshot("s")
    with pytest.raises(FileExistsError, match=r"model\.lr was 0\.05 and is now 0\.5"):
        run(f"{command} --model.lr 0.5")
    assert snapshot("s") == before
    run(f"{command} --trainer.max_rounds 3")
    assert summary("s/Local/seed-0")["round"] == 3


def test_a_grid_sets_validation_data_aside_and_survives_a_diverging_point():
    cli = run(f"compare {TINY} --algorithms [FedAvg] --seeds 0 --grid '{{model.lr: [0.0, 0.5, 1e30]}}' --output s")
    assert config("s/FedAvg/lr=0.5/seed-0")["data"]["init_args"]["val_fraction"] == 0.2
    assert table()["FedAvg"]["setting"] == "lr=0.5"
    assert [(row["status"], row["chosen"]) for row in rows("s/settings.csv")] == [
        ("finished", "0"),
        ("finished", "1"),
        ("failed", "0"),
    ]
    assert not cli.failed


def test_the_tasks_of_an_array_share_the_runs(monkeypatch):
    command = f"compare {TINY} --algorithms [Local] --seeds [0,1,2] --output s"
    for name, value in {"COUNT": 2, "MIN": 1, "MAX": 2, "ID": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    run(command)
    assert finished() == ["Local/seed-1"]
    assert table()["Local"]["unfinished"] == "2"
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    run(command)
    assert table()["Local"]["seeds"] == "3"


def test_shares_cover_every_run_once():
    runs = list(range(11))
    array = {"SLURM_ARRAY_TASK_" + key: value for key, value in {"MIN": "4", "MAX": "8", "STEP": "2"}.items()}
    array["SLURM_ARRAY_TASK_COUNT"] = "3"
    tasks = [runs[own_share(None, array | {"SLURM_ARRAY_TASK_ID": task})] for task in "468"]
    assert tasks == [runs[own_share(f"{share}/3", {})] for share in (1, 2, 3)]
    assert sorted(run for own in tasks for run in own) == runs
    with pytest.raises(ValueError, match="not evenly numbered"):
        own_share(None, array | {"SLURM_ARRAY_TASK_ID": "4", "SLURM_ARRAY_TASK_MAX": "9"})


def test_jobs_give_the_same_scores_and_a_crash_ends_one_run():
    command = f"compare {TINY} --algorithms [FedPer] --seeds [0,1,2] {ACCIDENT} --trainer.callbacks.seed 1"
    run(f"{command} --output serial")
    Path("trouble").touch()
    run(f"{command} --trainer.callbacks.kind crash --jobs 2 --output s")
    assert finished() == ["FedPer/seed-0", "FedPer/seed-2"]
    assert "ended with status 9" in Path("s/table.md").read_text()
    assert scores("s/FedPer/seed-2") == scores("serial/FedPer/seed-2")


def test_the_base_algorithms_arguments_reach_its_own_class_alone():
    found = planned(["FedProx", "Ditto"], "{algorithm: {class_path: FedProx, init_args: {mu: 7, epochs: 4}}}")
    assert found["FedProx"]["algorithm"]["init_args"]["mu"] == 7
    assert found["Ditto"] == planned(["Ditto"])["Ditto"]


def test_entries_with_arguments_and_names():
    found = planned(
        [
            {"Ditto": {"mu": 0.1}},
            {"class_path": "Ditto", "init_args": {"mu": 2, "reducer": "Median"}},
            {"name": "Wide", "algorithm": "Local", "model": {"init_args": {"hidden": [500]}}},
        ]
    )
    assert list(found) == ["Ditto (mu=0.1)", "Ditto (mu=2, reducer=Median)", "Wide"]
    assert [own["algorithm"]["init_args"].get("mu") for own in found.values()] == [0.1, 2, None]
    assert found["Wide"]["model"]["init_args"]["hidden"] == [500]


def test_a_shipped_config_lends_its_method_and_not_its_data():
    found = planned(["Local", "configs/fedrep/cifar10.yaml"])
    assert found["FedRep"]["optimizer"]["init_args"]["momentum"] == 0.5
    assert all(found["FedRep"][group] == found["Local"][group] for group in ("data", "model", "trainer"))


def test_config_files_bring_their_data_and_their_own_models_and_options_win(monkeypatch):
    common = "data: {class_path: SyntheticClusters}\ntrainer: {max_rounds: 9, participation: %s}\n"
    Path("a.yaml").write_text(
        common % 0.5 + "algorithm: FedBN\nmodel: {class_path: MLP, init_args: {batch_norm: true}}"
    )
    Path("b.yaml").write_text(common % 1.0 + "algorithm: FedPer\nmodel: MLP")
    monkeypatch.setattr("plfed.study.conducting.run_trials", lambda *_: None)
    run("compare --algorithms [a.yaml,b.yaml] --seeds 0 --data.num_clients 5 --trainer.max_rounds 1 --output s")
    a, b = config("s/FedBN/seed-0"), config("s/FedPer/seed-0")
    assert a["data"] == b["data"] and a["data"]["init_args"]["num_clients"] == 5
    assert [own["model"]["init_args"]["batch_norm"] for own in (a, b)] == [True, False]
    assert [(own["trainer"]["max_rounds"], own["trainer"]["participation"]) for own in (a, b)] == [(1, 0.5), (1, 1)]


def test_a_studys_config_may_list_config_files(monkeypatch):
    Path("ditto.yaml").write_text("algorithm: {class_path: Ditto, init_args: {mu: 0.25}}")
    Path("study.yaml").write_text("algorithms: [Local, ditto.yaml]\nseeds: [4]\ntrainer: {max_rounds: 2}")
    monkeypatch.setattr("plfed.study.conducting.run_trials", lambda *_: None)
    run("compare --config study.yaml --output s")
    own = config("s/Ditto/seed-4")
    assert (own["algorithm"]["init_args"]["mu"], own["trainer"]["max_rounds"]) == (0.25, 2)


def test_an_entry_keeps_what_it_sets_and_the_closest_key_wins():
    entries = [
        "FedProx",
        {"name": "NoPull", "FedProx": {"mu": 0}},
        "Ditto",
        {"algorithm": "FedPer", "optimizer": "SGD"},
    ]
    grid = {"algorithm.mu": 1, "Ditto.mu": 2, "model.lr": 0.3, "NoPull.model.lr": 0.4, "optimizer.lr": 0.5}
    found = planned(entries, grid=grid)
    assert list(found) == ["FedProx, mu=1, lr=0.3", "NoPull, lr=0.4", "Ditto, mu=2, lr=0.3", "FedPer, lr=0.5"]
    assert found["NoPull, lr=0.4"]["algorithm"]["init_args"]["mu"] == 0
    assert found["FedPer, lr=0.5"]["optimizer"]["init_args"]["lr"] == 0.5


def test_tuning_that_would_turn_a_files_ablation_into_the_method_is_refused():
    Path("ablation.yaml").write_text("algorithm: {class_path: FedProx, init_args: {mu: 0}}")
    with pytest.raises(ValueError, match="would make FedProx and ablation the same"):
        planned(["FedProx", "ablation.yaml"], grid={"algorithm.mu": [1, 2]})


def test_an_entry_may_name_classes_by_their_import_paths():
    adam = "{class_path: torch.optim.Adam, init_args: {lr: 0.01}}"
    entries = f"[FedAvg: {{server_optimizer: {adam}}}, {{name: Adam, algorithm: FedAvg, optimizer: {adam}}}]"
    assert not run(
        f"compare {TINY} --algorithms '{entries}' --grid '{{Adam.optimizer.eps: 0.1}}' --seeds 0 --output s"
    ).failed
    assert config("s/Adam/eps=0.1/seed-0")["optimizer"]["init_args"]["lr"] == 0.01


def test_an_alpha_replaces_the_default_partition_alone():
    [found] = planned(["Local"], vary={"data.partition.alpha": [0.1]}).values()
    partition = found["data"]["init_args"]["partition"]
    assert partition["class_path"].endswith("Dirichlet") and partition["init_args"]["num_clients"] == 20
    with pytest.raises(ValueError, match="'alpha' is not accepted"):
        planned(["Local"], "{data: {init_args: {partition: IID}}}", vary={"data.partition.alpha": [0.1]})


def test_a_varied_config_lies_under_what_an_entry_sets():
    Path("wide.yaml").write_text("data: SyntheticClusters\nmodel: {init_args: {hidden: [9]}}\ntrainer: {max_rounds: 7}")
    normed = {"algorithm": "FedBN", "model": {"init_args": {"batch_norm": True}}, "trainer": {"max_rounds": 2}}
    vary = {"config": ["wide.yaml", {"name": "images", "model": "CNN"}], "trainer.participation": [0.5]}
    found = list(planned(["FedAvg", normed], vary=vary).values())
    assert [own["data"]["class_path"].rpartition(".")[2] for own in found] == ["SyntheticClusters"] * 2 + ["Digits"] * 2
    assert [own["model"]["class_path"].rpartition(".")[2] for own in found] == ["MLP", "MLP", "CNN", "CNN"]
    assert [own["model"]["init_args"]["batch_norm"] for own in found] == [False, True, False, True]
    assert [(own["trainer"]["max_rounds"], own["trainer"]["participation"]) for own in found] == [
        (rounds, 0.5) for rounds in (7, 2, 30, 2)
    ]


def test_a_grid_applies_an_algorithms_argument_where_it_exists():
    found = planned(["Local", "Ditto", "FedProx"], grid={"algorithm": {"mu": [1, 2]}, "FedProx.epochs": 3})
    assert list(found) == ["Local", "Ditto, mu=1", "Ditto, mu=2", "FedProx, mu=1, epochs=3", "FedProx, mu=2, epochs=3"]
    assert found["FedProx, mu=2, epochs=3"]["algorithm"]["init_args"]["epochs"] == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--algorithms [Local,FedRap]", "no class FedRap"),
        ("--algorithms [Local,Local]", "twice"),
        ("--algorithms '[Ditto: {mu: -1}]'", "`mu` is -1"),
        ("--algorithms []", "is empty"),
        ("--seeds [1,1]", "different seeds"),
        ("--algorithms [Local] --grid '{algorithm.mu: [1, 2]}'", "applies to none"),
        ("--algorithms [Local] --grid '{model.lrr: [1, 2]}'", "'lrr' is not accepted"),
        ("--algorithms [Local] --grid '{data.partition.alpha: [1, 2]}'", "share their data"),
        ("--algorithms [Local] --optimizer SGD --grid '{model.lr: [1, 2]}'", "Use optimizer.lr"),
        ("--algorithms '[FedProx: {mu: 0}]' --grid '{FedProx.mu: [1, 2]}'", "keeps the values that it sets"),
        ("--algorithms [Local] --vary '{trainer.seed: [1, 2]}'", "Use `algorithms`, `seeds`"),
        ("--algorithms [Local] --vary '{model.lr: [1, 1.0]}'", "twice"),
        ("--algorithms [Local] --vary '{model.lr: []}'", "no values"),
        ("--algorithms [Local] --vary '{model.lr: [1]}' --grid '{model.lr: [2]}'", "in both"),
        ("--algorithms [Local] --baseline FedAvg", "Choose one of the algorithms: Local"),
        ("--algorithms [Local] --shard 3/2", "from 1/n to n/n"),
        ("--algorithms [Local] --jobs 0", "`jobs` is 0"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(options, cause):
    with pytest.raises(ValueError, match=cause):
        run(f"compare {options} --output s")
    assert not Path("s").exists()
