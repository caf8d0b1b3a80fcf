"""What the ranks of the tests' jobs do."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

from plfed import DivergenceError, FederatedDataModule, algorithms
from plfed.algorithms import Ditto
from plfed.cluster import interruption
from plfed.data.io.images import cached
from plfed.runs import checkpoint
from tests.runs.federation import Acting, After, Net, federation, fit, outcome, trainer

CASES = {
    "idle rank": ("FedRep", {"participation": 0.2}),
    "three clients": ("Ditto", {"participation": 0.6}),
    "batched": ("FedPer", {"participation": 1.0, "executor": "batched"}),
    "spilled": ("SCAFFOLD", {"state_memory": 0}),
    "optimizer state": ("FedAvg", {"keep_optimizer_state": True}),
    "nothing sent": ("Local", {}),
}


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def cases(devices, accelerator="cpu"):
    found = {}
    for case, (name, options) in CASES.items():
        algorithm = getattr(algorithms, name)()
        model = Net(dropout=0 if case == "batched" else 0.2)
        fitted = fit(
            algorithm, 4, f"{case}-{devices}", None, model, devices=devices, accelerator=accelerator, **options
        )
        found[case] = outcome(fitted)
    return found


def ditto(max_rounds, run_dir="run", ckpt_path=None, options=None):
    return outcome(fit(Ditto(), max_rounds, run_dir, ckpt_path, **options or {}))


def inferred():
    fitted = fit(Ditto(), 1)
    return fitted.fabric.world_size, fitted.fabric.global_rank, torch.get_num_threads()


def signalled(number, target, options, run_dir="run"):
    """In round 3, the rank ``target`` gets a signal. A step of any rank goes on until that rank has heard of it."""

    def step(module):
        if rank() == target:
            signal.raise_signal(number)
        while not fitted._simulation.site.interruption.should_stop():
            time.sleep(0.01)

    fitted = trainer(6, run_dir, **options)
    fitted.fit(Acting(3, step), federation(), Ditto())


def idle_rank_signalled():
    """The one client of round 3 trains on rank 0, while rank 1 waits in a collective and gets the signal there."""
    Path(f"pid-{rank()}").write_text(str(os.getpid()))

    def step(module):
        time.sleep(0.2)
        os.kill(int(Path("pid-1").read_text()), signal.SIGTERM)
        while not fitted._simulation.site.interruption.should_stop():
            time.sleep(0.01)

    fitted = trainer(6, devices=2, participation=0.2)
    fitted.fit(Acting(3, step), federation(), Ditto())


def stuck(devices, timeout=1800):
    """The last rank never comes back from a step of round 3."""

    def step(module):
        if rank() == devices - 1:
            Path("stuck").write_text(str(os.getpid()))
            time.sleep(3600)

    interruption.GRACE_SECONDS = 0.5
    fit(Ditto(), 6, model=Acting(3, step), devices=devices, timeout=timeout, checkpoint_every_n_rounds=1)


def failing(where):
    def fail(_):
        if rank() == 1 and where == "death":
            signal.raise_signal(signal.SIGKILL)
        if rank() == 1:
            raise ZeroDivisionError("a fault on rank 1")

    options = {"callbacks": After(3, fail)} if where == "callback" else {"model": Acting(3, fail)}
    fit(Ditto(), 6, devices=2, checkpoint_every_n_rounds=1, **options)


def killed_while_saving(devices, step):
    """Dies with SIGKILL in the save of round 3, as it comes to ``step``."""
    original = getattr(checkpoint.Saver, step)

    def dying(self, *arguments):
        if self._simulation.round == 3:
            signal.raise_signal(signal.SIGKILL)
        return original(self, *arguments)

    if rank() == (devices - 1 if step == "_put" else 0):
        setattr(checkpoint.Saver, step, dying)
    ditto(6, options={"devices": devices, "checkpoint_every_n_rounds": 1})


class SlowData(FederatedDataModule):
    def prepare_data(self):
        Path(f"downloaded-by-{rank()}").touch()
        time.sleep(4)

    def load_clients(self):
        def decode():
            Path(f"decoded-by-{rank()}").touch()
            time.sleep(0.2)
            return {"values": np.zeros(1)}

        cached("slow", [Path(__file__)], decode)
        return federation().load_clients()


def shared_decisions():
    found = {"folder": str(fit(Ditto(), 1, None, data=SlowData(), devices=2, timeout=3).run_dir)}
    stop = After(2, lambda fitted: setattr(fitted, "should_stop", rank() == 1))
    found["stopped"] = fit(Ditto(), 6, "stopped", devices=2, callbacks=stop).current_round
    diverging = Acting(3, lambda module: float("nan") if module.client_id == "c" else 1)
    for name, attempt in {
        "diverged": lambda: fit(Ditto(), 6, "diverged", model=diverging, devices=2, participation=1),
        "occupied": lambda: fit(Ditto(), 6, "stopped", devices=2),
        "other size": lambda: fit(Ditto(), 6, "three", devices=3),
    }.items():
        try:
            attempt()
        except (DivergenceError, FileExistsError, ValueError) as error:
            found[name] = f"{type(error).__name__}: {error}"
    ranks = fit(Ditto(), 1, "afterwards", devices=2).ranks
    found["gathered"] = [ranks.gather("x" * length * rank()) for length in range(4070, 4090)]
    return found


def as_main(*command):
    """Become ``python *command``, without importing again."""
    if command[0] == "-m":
        sys.argv = list(command[1:])
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(command)
        runpy.run_path(command[0], run_name="__main__")
