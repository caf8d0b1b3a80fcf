"""The features that must work together, and the runs that combine them.

To add a feature, give it an entry in ``FEATURES``. List it in ``INVISIBLE`` if it must not change a run's results, and
list in ``REFUSED`` any pair that plfed refuses. ``test_pairwise.py`` and ``tests/benchmarks/kills.py`` then cover it.
"""

import copy
import random
from functools import partial
from itertools import combinations

import torch

from plfed import Corruption
from plfed import algorithms as a
from plfed.callbacks import Callback, ModelCheckpoint
from plfed.compression import QSGD, TopK
from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.testing.outcome import outcome_of, quietly, require_same
from tests.runs.federation import Net, federation, suited, trainer

ROUNDS = 4
SIZES = {"a": 15, "b": 6, "c": 14, "d": 8, "e": 19, "f": 8}

# One algorithm for each way of using the engine.
FAMILIES = {
    "server optimizer": partial(a.FedAvg, server_optimizer=partial(torch.optim.Adam, lr=0.02, eps=0.01)),
    "personal heads": partial(a.FedRep, head_epochs=1),
    "robust, with personal models": partial(a.Ditto, reducer=a.Median()),
    "control variates": a.SCAFFOLD,
    "several exchanges": partial(a.ProxSkip, p=0.5),
    "pairs of clients": partial(a.FPFC, steps=2),
    "fine-tuning": partial(a.FedAvgFT, finetune_epochs=1),
    "prototypes": a.FedProto,
    "clusters": partial(a.IFCA, 2),
    "nothing sent": a.Local,
}
# Each feature's levels, the plain one first, with the trainer's options for each. `algorithm` is given to `fit`.
FEATURES = {
    "algorithm": {name: {"algorithm": make} for name, make in FAMILIES.items()},
    "executor": {"loop": {"executor": "loop"}, "batched": {"executor": "batched"}},
    "spilling": {"no": {}, "some": {"state_memory": 1500}, "all": {"state_memory": 0}},
    "optimizer state": {"fresh": {}, "kept": {"keep_optimizer_state": True}},
    "drop-outs": {"no": {}, "yes": {"dropout_rate": 0.3}},
    "corruption": {
        "no": {},
        "labels": {"corruption": Corruption(0.34)},
        "noise": {"corruption": Corruption(0.17, "noise")},
    },
    "privacy": {
        "no": {},
        "client": {
            "privacy": ClientPrivacy(0.2, noise_multiplier=0.5, adaptive_clipping=True, count_noise=1, noise_seed=0)
        },
        "sample": {"privacy": SamplePrivacy(1.0, noise_multiplier=1.0, noise_seed=0)},
    },
    "compression": {"no": {}, "top-k": {"compression": TopK(0.4)}, "QSGD": {"compression": QSGD(1000)}},
    "best": {
        "no": {"check_val_every_n_rounds": None},
        "early": {"callbacks": [ModelCheckpoint("val/personal/loss", "max")]},
        "late": {"callbacks": [ModelCheckpoint("val/personal/loss", "min")]},
    },
    "precision": {name: {"precision": name} for name in ("64-true", "32-true", "bf16-mixed", "16-mixed")},
    "ranks": {1: {}, 2: {}},
    "resume": {"no": {}, "same ranks": {}, "other ranks": {}},
}
INVISIBLE = ("executor", "spilling", "ranks", "resume")
# Two levels that plfed refuses together, with words of its message.
REFUSED = {
    (("algorithm", "several exchanges"), ("drop-outs", "yes")): "valid only if every client",
    (("algorithm", "several exchanges"), ("privacy", "sample")): "ProxSkip cannot be used with SamplePrivacy",
    **{
        (("algorithm", name), ("privacy", "client")): "cannot be used with ClientPrivacy"
        for name in ("robust, with personal models", "control variates", "several exchanges", "pairs of clients")
    },
    **{
        (("algorithm", name), ("privacy", level)): "does not declare that it qualifies"
        for name in ("prototypes", "clusters")
        for level in ("client", "sample")
    },
    **{
        (("algorithm", name), ("compression", level)): "is not a change to weights that the server sent"
        for name in ("several exchanges", "pairs of clients", "clusters")
        for level in ("top-k", "QSGD")
    },
}
# How far rounding may move a weight or a loss. Weights move by 0.1 to 1 in a run.
ROUNDING = {"64-true": 1e-9, "32-true": 1e-4, "bf16-mixed": 5e-2, "16-mixed": 5e-3}

PLAIN = {feature: next(iter(levels)) for feature, levels in FEATURES.items()}


def pairs_of(case):
    return set(combinations(((feature, case[feature]) for feature in FEATURES if feature in case), 2))


def is_allowed(case):
    return not any(all(case.get(feature) == level for feature, level in pair) for pair in REFUSED)


def all_pairs():
    levels = [(feature, level) for feature, own in FEATURES.items() for level in own]
    return [pair for pair in combinations(levels, 2) if pair[0][0] != pair[1][0] and is_allowed(dict(pair))]


def covered_by(case):
    """16 bits round so coarsely that they could hide a fault, so only the pairs with the precision count there."""
    coarse = "mixed" in case.get("precision", "")
    return {pair for pair in pairs_of(case) if not coarse or "precision" in dict(pair)}


def random_case(generator, start=(), score=lambda case: 0):
    """Complete ``start`` a feature at a time, each with an allowed level of the highest ``score``."""
    case = dict(start)
    for feature in generator.sample([name for name in FEATURES if name not in case], len(FEATURES) - len(case)):
        choices = (case | {feature: level} for level in FEATURES[feature])
        case = max(filter(is_allowed, choices), key=lambda own: (score(own), generator.random()))
    return {feature: case[feature] for feature in FEATURES}


def pairwise_cases(seed=0):
    """Few cases that cover every allowed pair of levels, and one in each 16-bit precision that must be exact."""
    generator, stored = random.Random(seed), {"spilling": "all", "optimizer state": "kept", "resume": "same ranks"}
    cases = [PLAIN | stored | {"precision": name, "best": "early"} for name in ("bf16-mixed", "16-mixed")]
    missing = set(all_pairs()).difference(*map(covered_by, cases))

    def gain(case):
        return len(covered_by(case) & missing)

    for pair in all_pairs():
        if pair in missing:
            start = {"precision": generator.choice(("64-true", "64-true", "32-true"))} | dict(pair)
            start = start if is_allowed(start) else dict(pair)
            cases.append(max((random_case(generator, start, gain) for _ in range(3)), key=gain))
            missing -= covered_by(cases[-1])
    return cases


def label(case):
    return ", ".join(f"{feature}: {level}" for feature, level in case.items() if level != PLAIN[feature]) or "plain"


def legs(case):
    """The number of ranks that the run starts on, and that it is resumed on, if it is."""
    return [
        case["ranks"],
        *{"no": [], "same ranks": [case["ranks"]], "other ranks": [3 - case["ranks"]]}[case["resume"]],
    ]


def train(case, run_dir, devices=1, callbacks=(), **more):
    """Start the run of ``case``, or continue it."""
    options = copy.deepcopy({k: v for feature, level in case.items() for k, v in FEATURES[feature][level].items()})
    algorithm = options.pop("algorithm")()
    options |= {"callbacks": [*options.get("callbacks", ()), *callbacks], "devices": devices} | more
    model = suited(Net(dropout=0), algorithm)
    if case["privacy"] != "no":  # It refuses BatchNorm.
        model.body[1] = torch.nn.LayerNorm(6) if case["optimizer state"] == "kept" else torch.nn.Identity()
    with quietly():
        fitted = trainer(ROUNDS, run_dir, participation=1 if algorithm.aggregator.needs_everyone else 0.7, **options)
        fitted.fit(model.float(), federation(sizes=SIZES), algorithm, "last")
    return fitted


def _figures(fitted):
    """The models, and every figure but timings and accuracies, which jump."""
    rows = [*fitted.history, {"round": "test", **fitted.test(verbose=False)}]
    return outcome_of(fitted) | {
        f"round {row['round']}: {name}": torch.tensor(value, dtype=torch.float64)
        for row in rows
        for name, value in row.items()
        if name not in ("round", "seconds") and "accuracy" not in name
    }


def result_of(fitted, case):
    """What a finished run has come to, and what its best checkpoint holds."""
    with quietly():
        result = _figures(fitted)
        if case["best"] != "no":
            fitted.test(ckpt_path="best", verbose=False)
            result |= {f"best {key}": value for key, value in outcome_of(fitted).items()}
    return result


class EveryRound(Callback):
    def __init__(self):
        self.rounds = []

    def on_round_end(self, trainer, metrics):
        self.rounds.append((metrics["val/personal/loss"], outcome_of(trainer)))


def plain_result(case, run_dir):
    """The same from one unbroken loop that spills nothing and saves nothing, and finds its best round by itself."""
    plain = case | {feature: PLAIN[feature] for feature in INVISIBLE} | {"best": "no"}
    if case["best"] == "no":
        return result_of(train(plain, run_dir, enable_checkpointing=False), plain)
    seen = EveryRound()
    fitted = train(plain, run_dir, 1, [seen], enable_checkpointing=False, check_val_every_n_rounds=1)
    _, best = {"early": max, "late": min}[case["best"]](seen.rounds, key=lambda entry: entry[0])
    return result_of(fitted, plain) | {f"best {key}": value for key, value in best.items()}


def require_plain(result, expected, case):
    """One rank's loop must give the plain result bit for bit, and the rest up to rounding."""
    exact = case["executor"] == "loop" and set(legs(case)) == {1}
    require_same(result, expected, 0 if exact else ROUNDING[case["precision"]], f"With {label(case)}, {{}}.")
