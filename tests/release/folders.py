"""Runs, a study and exports that the command line of commit 67fb4ec made from a table."""

import shutil
from contextlib import chdir
from pathlib import Path

from tests.cli.helpers import TABLE, run, write_visits

RUNS = {
    "plain": "--algorithm FedPer --optimizer Adam --lr_scheduler StepLR --lr_scheduler.step_size 1",
    "neighbours": "--algorithm KNNPer",
    "sample_private": "--algorithm FedPer --trainer.privacy SamplePrivacy --trainer.privacy.noise_multiplier 1",
    "client_private": "--algorithm FedRep --trainer.privacy ClientPrivacy --trainer.privacy.noise_multiplier 0.1",
}
STUDY = (
    f"compare {TABLE} --trainer.max_rounds 2 --algorithms [Local,FedAvgFT,Ditto] --grid '{{Ditto.mu: [0.1, 1]}}' "
    "--seeds [0,1] --output study"
)


def store(folder):
    """Each run at round 3 in ``runs/``, with its export and predictions, and its summary at round 5 in ``later/``."""
    Path(folder, "later").mkdir(parents=True)
    with chdir(folder):
        write_visits("visits.csv", count=20)
        write_visits("new.csv", seed=1, count=2)
        for name, options in RUNS.items():
            run(f"fit {TABLE} {options} --trainer.run_dir runs/{name}")
            run(f"export --config runs/{name} --output exports/{name} --compact {name == 'plain'}")
            run(f"predict --config runs/{name} --input new.csv --output exports/{name}.csv")
            shutil.copytree(f"runs/{name}", "copy")
            run("fit --config copy --ckpt_path last --trainer.max_rounds 5")
            shutil.copy("copy/summary.json", f"later/{name}.json")
            shutil.rmtree("copy")
        run(STUDY)
        for file in Path().rglob("*.*"):
            if file.suffix in (".png", ".pdf", ".svg", ".html"):
                file.unlink()
            elif file.suffix in (".yaml", ".json"):
                file.write_bytes(file.read_bytes().replace(f"{Path.cwd()}/".encode(), b""))
