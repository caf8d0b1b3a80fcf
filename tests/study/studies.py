"""Studies with chosen scores, written without training."""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from plfed.runs.folder import RunFolder
from plfed.study.design import Design, Trial
from plfed.study.folder import ASSESSMENT, TERMS, Layout, record_outcome


def write_study(runs, metric="accuracy", higher=True, folder=Path("s")):
    """``runs`` has ``(algorithm, setting, seed, validation score, scores by client)``. Text for scores is an error."""
    trials = [Trial(name, setting, seed, f"run-{i}") for i, (name, setting, seed, *_) in enumerate(runs)]
    Layout(folder, Design()).write([(trial, {"trainer": {"max_rounds": 2}}) for trial in trials])
    name = f"test/personal/{metric}"
    for trial, (*_, validation, scores) in zip(trials, runs, strict=True):
        home = RunFolder(folder / trial.folder)
        if isinstance(scores, str):
            record_outcome(home.path, scores)
            continue
        ordered = sorted(scores.values(), reverse=not higher)
        worst, mean = ordered[: math.ceil(len(ordered) / 10)], sum(ordered) / len(ordered)
        costs = {"seconds": 1.0, "bytes_up": 500, "bytes_down": 500}
        summary = {"algorithm": trial.algorithm, "seed": trial.seed, "round": 2, "fingerprint": trial.seed, **costs}
        summary |= {name: mean, f"{name}_mean": mean, f"{name}_worst10": sum(worst) / len(worst)}
        clients = [{"client": client, "train_samples": 5, name: value} for client, value in scores.items()]
        home.write_results(summary | {f"val/personal/{metric}": validation}, clients)
        home.write_metrics([{"round": i, f"val/personal/{metric}": validation * i / 2, **costs} for i in (1, 2)])
        (home.path / ASSESSMENT).write_text(json.dumps({"higher_is_better": {metric: higher}}))
        record_outcome(home.path)
    return folder


def write_terms(home, clients, right, **more):
    """Give a run its results sample by sample. ``right`` has a row a client."""
    terms = np.stack([right.ravel(), np.full(right.size, 1 / right.shape[1])], 1)
    arrays = {"accuracy/terms": terms, "accuracy/counts": np.full(*right.shape)}
    safetensors.numpy.save_file(arrays, home / TERMS)
    (home / ASSESSMENT).write_text(json.dumps({"round": 2, "samples": dict.fromkeys(clients, right.shape[1]), **more}))
