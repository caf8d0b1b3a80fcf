"""A federation of processes over NVFlare, from the command line alone."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml

from plfed.cli import main
from tests.cluster.forks import wait_until
from tests.sites.network import ADDRESS, End, on_loopback_alone
from tests.sites.plain import federated

SITES = ("east", "north", "south")
PLANTED = ("Zebulon", "987654", "ruined-row")
SCHEMA = {"x": {"low": -3, "high": 3}, "ward": {"categories": ["A", "B"]}, "label": {"categories": ["no", "yes"]}}
CONFIG = {
    "data": {
        "class_path": "Table",
        "init_args": {"path": "tables", "schema": "schema.json", "batch_size": None, "val_fraction": 0.25},
    },
    "model": {"class_path": "MLP", "init_args": {"hidden": [4], "lr": 0.3}},
    "algorithm": {"class_path": "FedPer"},
    "trainer": {"max_rounds": 3, "precision": "64-true", "accelerator": "cpu", "timeout": 120},
}


def write_files(config=CONFIG):
    Path("tables").mkdir()
    for seed, site in enumerate(SITES):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(size := 40 + 12 * seed)).round(3)
        label = np.where(x + rng.normal(size=size) > seed / 3, "yes", "no")
        table = pd.DataFrame({"x": x, "ward": rng.choice(["A", "B"], size), "name": PLANTED[0], "label": label})
        table.loc[0, ["x", "ward"]] = float(PLANTED[1]), PLANTED[0]
        table.to_csv(f"tables/{site}.csv", index=False)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("study.yaml").write_text(yaml.safe_dump(config))
    main(["kits", "--server", ADDRESS, "--sites", f"[{', '.join(SITES)}]"])


def start(name, *more):
    command, path = ("join", f"tables/{name}.csv") if name in SITES else ("serve", "nowhere")
    return End(name, main, [command, "--config", "study.yaml", "--kit", f"kits/{name}", "--data.path", path, *more])


def hashes(path, site):
    entries = [json.loads(line) for line in Path(path).read_text().splitlines() if line]
    return [entry["sha256"] for entry in entries if entry["site"] == site]


def run_federation():
    write_files()
    server = start("server")
    wait_until(lambda: Path("runs/server").exists() or server.poll() is not None)
    assert server.poll() is None, server.output
    changed = start("north", "--model.lr", "0.1")
    assert changed.wait() == 1 and "model.lr is 0.1, but 0.3 at the server" in changed.output, changed.output
    assert "north cannot take part: its config" in server.output
    Path("ruined.csv").write_text(Path("tables/south.csv").read_text() + f"{PLANTED[2]},A,B,no\n")
    ruined = start("south", "--data.path", "ruined.csv")
    assert ruined.wait() == 1 and PLANTED[2] in ruined.output

    ends = {name: start(name) for name in SITES} | {"server": server}
    wait_until(lambda: "Round 1/3 is saved" in ends["north"].output or any(end.poll() for end in ends.values()))
    assert not any(end.poll() for end in ends.values()), [end.output for end in ends.values()]
    ends["north"].kill()
    ends["north"] = start("north")
    assert [end.wait() for end in ends.values()] == [0] * 4, [end.output for end in ends.values()]


def test_three_sites_match_numpy_and_the_simulation_and_keep_their_rows(capsys):
    on_loopback_alone(run_federation)

    simulation = main(["fit", "--config", "study.yaml", "--trainer.run_dir", "simulated"])
    start = safetensors.torch.load_file("runs/server/checkpoints/round-000003/initial.safetensors")
    expected = federated(start, simulation.datamodule.clients.train, 3, 0.3, personal="head")
    rows = pd.read_csv("simulated/clients.csv", index_col="client")
    pd.testing.assert_frame_equal(pd.read_csv("runs/server/clients.csv", index_col="client"), rows, rtol=1e-9)
    for site in SITES:
        own = main(["test", "--config", f"runs/{site}"])
        torch.testing.assert_close(own.trainer.client_state_dict(site), expected[site], rtol=0, atol=1e-9)
        assert own.scores["test/personal/loss"] == pytest.approx(rows["test/personal/loss"][site], abs=1e-9)
        assert set(hashes("runs/server/received.jsonl", site)) <= set(hashes(f"runs/{site}/sent.jsonl", site))

    for name in ("runs/north", "simulated"):
        main(["export", "--config", name, "--ckpt_path", "best", "--clients", "[north]", "--output", f"{name}-models"])
        given = ["--input", "tables/north.csv", "--client", "north"]
        main(["predict", "--export", f"{name}-models", *given, "--output", f"{name}-exported.csv"])
        main(["predict", "--config", name, *given, "--output", f"{name}-last.csv"])
    for kind in ("exported", "last"):
        pd.testing.assert_frame_equal(*(pd.read_csv(f"{name}-{kind}.csv") for name in ("runs/north", "simulated")))

    main(["report", "runs/server"])
    heads = [own[name].numpy().tobytes() for own in expected.values() for name in own if name.startswith("head")]
    for path in [Path("server.log"), *(path for path in Path("runs/server").rglob("*") if path.is_file())]:
        assert not any(secret in path.read_bytes() for secret in [*map(os.fsencode, PLANTED), *heads]), path
    capsys.readouterr()
    main(["audit", "runs/east"])
    assert "east, train: " in (said := capsys.readouterr().out) and '"model": "torch.float64[16]"' in said
    for command, folder in [("test", "server"), ("fit", "east")]:
        with pytest.raises(ValueError, match="This run is of real sites"):
            main([command, "--config", f"runs/{folder}", "--ckpt_path", "last"])
