"""Real sites over NVFlare, in a network namespace with nothing but loopback. Run it from the checkout's root:

python -m tests.benchmarks.sites manual HEART_CSV    the manual's commands, against the simulation
python -m tests.benchmarks.sites kills               30 random SIGKILLs, against the simulation
python -m tests.benchmarks.sites overhead [MB]       a round's time at two sites, against the simulation's
"""

import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.sites.network import ADDRESS, End, isolate

ROOT = Path(__file__).absolute().parents[2]


def compare(sites):
    """The largest differences from `plfed fit`, in the sites' weights and in the server's scores."""
    import pandas as pd

    from plfed.cli import main

    simulation = main(["fit", "--config", "study.yaml", "--trainer.run_dir", "simulated"]).trainer
    gaps = []
    for site in sites:
        own = main(["test", "--config", f"runs/{site}"]).trainer.client_state_dict(site)
        gaps += [float((own[name] - value).abs().max()) for name, value in simulation.client_state_dict(site).items()]
    print(f"Weights differ by at most {max(gaps):.1e}")
    for name in ("clients.csv", "metrics.csv"):
        real, simulated = (pd.read_csv(f"{folder}/{name}", index_col=0) for folder in ("runs/server", "simulated"))
        gap = (real - simulated[real.columns]).drop(columns="seconds", errors="ignore").abs().max().max()
        print(f"{name}: {len(real)} of {len(simulated)} rows differ by at most {gap:.1e}; it lacks", end=" ")
        print(sorted({*simulated} - {*real}))


def manual(table):
    import pandas as pd

    Path("hospitals").mkdir()
    for name, rows in pd.read_csv(table).groupby("hospital"):
        rows.drop(columns="hospital").to_csv(f"hospitals/{name}.csv", index=False)
    config, training, afterwards = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/sites.md").read_text(), re.S)[:3]
    Path("study.yaml").write_text(config)
    kits, *ends = ([sys.executable, "-m", *shlex.split(line)] for line in training.splitlines()[1:])
    subprocess.run(kits, check=True)
    assert not any(end.wait() for end in list(map(subprocess.Popen, ends)))
    for line in afterwards.splitlines()[1:]:
        subprocess.run([sys.executable, "-m", *shlex.split(line)], check=True)
    compare([path.stem for path in Path("hospitals").iterdir()])


def kills(count="30"):
    """Each kill waits for the server to hear something new, and then for a random part of a round."""
    from tests.sites.test_command_line import CONFIG, SITES, start, write_files

    model = {"class_path": "MLP", "init_args": {"hidden": [4], "lr": 0.03}}
    trainer = CONFIG["trainer"] | {"max_rounds": 60, "timeout": 600}
    write_files(CONFIG | {"algorithm": {"class_path": "SCAFFOLD"}, "model": model, "trainer": trainer})
    rng, ends = random.Random(0), {name: start(name) for name in ("server", *SITES)}

    def replies():
        return path.read_text().count('"round"') if (path := Path("runs/server/received.jsonl")).exists() else 0

    for kill in range(int(count)):
        awaited = replies() + rng.randint(1, 14)
        while replies() < awaited:
            assert not any(end.poll() is not None for end in ends.values()), [end.output for end in ends.values()]
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.05))
        ends[victim := rng.choice(["server", *ends])].kill()
        saved = max((path.name for path in Path().glob("runs/server/checkpoints/round-*")), default="the start")
        print(f"Kill {kill + 1}: {victim}, after {saved}", flush=True)
        ends[victim] = start(victim)
    assert not any(end.wait() for end in ends.values()), [end.output for end in ends.values()]
    compare(SITES)


def overhead(megabytes="0"):
    import psutil
    import torch
    from torch.utils.data import TensorDataset

    from plfed import FederatedDataModule, FederatedTrainer
    from plfed.algorithms import FedAvg
    from plfed.callbacks import Callback
    from plfed.models import MLP
    from plfed.sites import joining, link, serving

    width, sites = max(16, int((float(megabytes) * 1e6 / 4) ** 0.5)), ["a", "b"]

    class Clock(Callback):
        def __init__(self):
            self.ticks = []

        def on_round_start(self, trainer):
            ends = psutil.Process(parent).children()
            self.ticks.append((time.perf_counter(), sum(sum(end.cpu_times()[:2]) for end in ends)))

        def on_fit_end(self, trainer):
            seconds, cpu = torch.tensor(self.ticks[1:], dtype=torch.float64).diff(dim=0).median(0).values.tolist()
            print(f"{trainer.run_dir}: the median round takes {seconds:.2f} s, and {cpu:.2f} s of CPU at all ends")

    def run(name):
        held = {site: TensorDataset(torch.randn(8, 10), torch.arange(8) % 2) for site in sites}
        options = {"enable_progress_bar": False, "checkpoint_every_n_rounds": 1, "callbacks": Clock()}
        trainer = FederatedTrainer(4 if width > 16 else 22, accelerator="cpu", run_dir=name, **options)
        parts = MLP(hidden=[width, width]), FederatedDataModule.from_clients(held), FedAvg(), trainer
        if name == "simulated":
            return trainer.fit(*parts[:3])
        Path(name).mkdir()
        own = link.Link(link.Kit(Path("kits", name), "server" if name == "server" else "client"))
        if name == "server":
            serving.serve(parts, serving.Roster(own, Path(name), {}, 600, False))
        else:
            joining.Member(own, parts, {}, Path(name), (), 5).attend()
        return own.close()

    parent = os.getpid()
    link.make_kits(ADDRESS, sites, Path("kits"))
    for names in (["simulated"], ["server", *sites]):
        ends = [End(name, run, name) for name in names]
        assert not any(end.wait() for end in ends), [end.output for end in ends]
        print(re.search(".*median.*", ends[0].output)[0], f"(load {os.getloadavg()[0]:.1f})")


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if not isolate():
        sys.exit("This needs a private network namespace.")
    arguments = [os.path.abspath(own) if os.path.exists(own) else own for own in arguments]
    os.environ |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {"manual": manual, "kills": kills, "overhead": overhead}[command](*arguments)
