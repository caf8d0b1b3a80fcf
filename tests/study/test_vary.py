"""Studies over several cells, checked against plain runs."""

from pathlib import Path

import pandas as pd
import pytest

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg, FedProx, Local
from plfed.data import IID, Digits, Dirichlet
from plfed.models import MLP, Linear
from plfed.privacy import ClientPrivacy
from plfed.study import compare, load_study
from tests.cli.helpers import TINY, config, rows, run, scores, snapshot
from tests.study.test_studies import ACCURACY, QUIET, federation

ALPHA = "data.partition.alpha"


def test_a_cell_is_its_plain_run_and_only_what_is_new_is_trained(no_report, capsys):
    command = f"compare {TINY} --algorithms [FedAvg] --seeds 0 --target 0.1 --output s"
    run(command)
    first = snapshot("s/FedAvg/seed-0")
    command += " --algorithms [FedAvg,FedPer] --baseline FedPer"
    command += " --vary '{trainer.participation: [0.5, 1], data.num_clients: [4, 6]}'"
    before = snapshot("s")
    run(f"{command} --dry_run true")
    assert "8 runs: 7 to train and 1 finished" in capsys.readouterr().out and snapshot("s") == before
    run(command)
    assert snapshot("s/FedAvg/seed-0") == first and len(list(Path("s").rglob("summary.json"))) == 8

    run(f"fit {TINY} --algorithm FedAvg --trainer.participation 0.5 --data.num_clients 6 --trainer.run_dir plain")
    assert scores("s/FedAvg/data.num_clients=6/trainer.participation=0.5/seed-0") == scores("plain")
    study, keys = load_study("s"), ["algorithm", "trainer.participation", "data.num_clients"]
    table, clients, curves = (own.set_index(keys).sort_index() for own in (study.table, study.clients, study.curves))
    assert table.loc[("FedAvg", 0.5, 6), ACCURACY] == scores("plain")[ACCURACY]
    ours, theirs = (clients.loc[(name, 0.5, 6), ACCURACY].mean() for name in ("FedAvg", "FedPer"))
    assert table.loc[("FedAvg", 0.5, 6), "gain"] == pytest.approx(ours - theirs)
    curve = curves.loc[("FedAvg", 0.5, 6)]
    assert curve["round"].tolist() == [1, 2] and curve[ACCURACY].iloc[-1] == scores("plain")[ACCURACY]
    assert curve["bytes_up"].tolist() == [float(row["bytes_up"]) for row in rows("plain/metrics.csv")]
    assert list(pd.read_csv("s/curves.csv")) == list(study.curves)
    line = study.figures["data_num_clients-1"].axes[0].lines[0]
    assert line.get_ydata().tolist() == pytest.approx(100 * table.loc[("FedAvg", 0.5), ACCURACY].to_numpy())
    with pytest.raises(ValueError, match="several cells"):
        run("export s --algorithm FedAvg")


def test_from_python_with_partitions_models_and_a_report():
    def plain(model, partition):
        trainer = FederatedTrainer(barebones=True, **QUIET | {"max_rounds": 1})
        trainer.fit(model(), Digits(partition, batch_size=100), FedAvg())
        return trainer.test()[ACCURACY]

    data, options = Digits(Dirichlet(3), batch_size=100), QUIET | {"max_rounds": 1}
    study = compare(Linear, data, [FedAvg()], 0, "s", vary={ALPHA: [0.1, 10]}, **options)
    assert study.table[ACCURACY].tolist() == [plain(Linear, Dirichlet(3, alpha)) for alpha in (0.1, 10)]
    assert data.partition.alpha == 0.5
    vary = {"model": [Linear, MLP], "data.partition": [IID(2)]}
    other = compare(Linear, data, [FedAvg()], 0, "t", vary=vary, **options).table
    assert other[ACCURACY].tolist() == [plain(model, IID(2)) for model in (Linear, MLP)]
    assert other[["model", "data.partition"]].to_numpy().tolist() == [
        [m, "IID(num_clients=2)"] for m in ("Linear", "MLP")
    ]

    assert 'href="report-2.html"' in study.report().read_text(encoding="utf-8") and Path("s/report-2.html").exists()
    assert b"/MediaBox [ 0 0 237.6 " in Path("s/figures/data_partition_alpha-1.pdf").read_bytes()  # 3.3 inches.


def test_each_source_is_tuned_for_itself_and_an_ablation_keeps_its_value():
    sources = [{"name": name, "value": federation(seed)} for name, seed in (("north", 10), ("south", 20))]
    algorithms, grid = {"Full": FedProx(), "NoPull": FedProx(mu=0)}, {"FedProx.mu": [0.5, 1]}
    study = compare(Linear, federation(), algorithms, 0, "s", vary={"data": sources}, grid=grid, **QUIET)
    assert config("s/NoPull/data=south/seed-0")["algorithm"]["init_args"]["mu"] == 0
    alone = compare(Linear, federation(20), algorithms, 0, "t", grid=grid, **QUIET).table
    assert study.table.query("data == 'south'")[ACCURACY].tolist() == alone[ACCURACY].tolist()
    assert study.settings.query("algorithm == 'Full'").groupby("data")["chosen"].sum().tolist() == [1, 1]


def test_a_method_that_a_key_does_not_reach_is_trained_once():
    options = {"privacy": ClientPrivacy(epsilon=1), "vary": {"trainer.privacy.epsilon": [2, 8]}, **QUIET}
    table = compare(Linear, federation(), [Local(), FedAvg()], 0, "s", **options).table
    assert table["epsilon"].fillna(0).tolist() == pytest.approx([0, 2, 0, 8], rel=0.02)
    assert len(list(Path("s").rglob("summary.json"))) == 3
    assert "2 or 8, which does not apply to Local" in Path("s/paper.md").read_text(encoding="utf-8")
