"""What a report says in words: its findings, and the caveats that a reader must know before trusting its table."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from plfed.study.configs import arguments_of
from plfed.study.folder import saved_config
from plfed.study.formatting import Unit, byte_size, capitalised, duration, metric_title
from plfed.study.records import Entry, stacked
from plfed.study.results import Gains, Results, may_be_chance

_BY_CHANCE = 0.025
_FEWEST_POINTS = 9
_RISE, _LAST_STEP, _FALL = 0.01, 0.05, 0.05
_CORRELATIONS = (0.0, 0.5, 0.8)
_EDGE = 0.1
_EXPLODED = 10
_UNEQUAL_PASSES = 3


class Finding(NamedTuple):
    title: str
    value: str
    subject: str | None
    detail: str


def findings(results: Results, unit: Unit) -> Iterator[Finding]:
    """The best score, what the worst tenth gets, and who is helped or else what it cost."""
    entries = results.scored if results.is_study else results.scored[-1:]
    if not entries:
        return
    several, metric = len(entries) > 1, metric_title(results.metric)
    pooled, split = results.headline == results.score, "Test" if results.split == "test" else "Val."
    titles = {
        results.headline: f"{'Highest' if results.sign > 0 else 'Lowest'} {metric}" if several else f"{split} {metric}",
        f"{results.score}_worst10": "Best for the worst tenth" if several else "Worst tenth of clients",
    }
    for name, title in titles.items():
        means = [(value.mean, entry) for entry in entries if (value := entry.estimate(name))]
        if ranked := sorted(means, key=lambda pair: -results.sign * pair[0]):
            mean, best = ranked[0]
            alone = "Pooled over every client's samples." if name == results.score else "The mean of their scores."
            detail = _lead(results, best, ranked[1][1], name, unit) if len(ranked) > 1 else alone
            title += ", client mean" * (name == results.headline and not pooled)
            yield Finding(title, unit.number(mean) + unit.symbol, best.name, detail)

    federated = [entry for entry in entries if results.gains(entry) and entry.runs[0].algorithm != "Pooled"]
    if federated and results.baseline is not None:
        yield (_most_helped if results.has_verdicts else _largest_gain)(results, federated, results.baseline.name, unit)
    elif not several:
        summary = entries[0].runs[0].summary
        traffic = byte_size(summary["bytes_up"] + summary["bytes_down"])
        yield Finding(
            "Traffic", traffic, entries[0].name, f"Up and down, in {duration(summary['seconds'])} of training."
        )


def _most_helped(results: Results, entries: list[Entry], baseline: str, unit: Unit) -> Finding:
    """The algorithm that helps the most clients, less those it harms. Chance alone wins no title."""
    shares = {entry: tuple(map(results.gains(entry).share, ("helped", "harmed"))) for entry in entries}
    if not (helpful := [entry for entry in entries if shares[entry][0] > max(shares[entry][1], _BY_CHANCE)]):
        detail = f"The test samples show no client that gains over {baseline}."
        if any(helped for helped, _ in shares.values()):
            detail = f"Against {baseline}, no method helps more clients than it harms and than chance would."
        return Finding("Clients helped", "None shown", None, detail)
    best = max(helpful, key=lambda e: (shares[e][0] - shares[e][1], (results.gains(e).mean or (0,))[0]))
    helped, harmed = shares[best]
    detail = f"Against {baseline}, {harmed:.1%} are harmed and {max(1 - helped - harmed, 0):.1%} undecided."
    if len(entries) > 1:
        detail += f" The best of {len(entries)} methods owes something to luck."
    return Finding("Most clients helped" if len(entries) > 1 else "Clients helped", f"{helped:.1%}", best.name, detail)


def _largest_gain(results: Results, entries: list[Entry], baseline: str, unit: Unit) -> Finding:
    means = [(gain.mean, entry) for entry in entries if (gain := results.gains(entry).mean)]
    mean, best = max(means, key=lambda pair: pair[0])
    detail = f"{results.gains(best).share_below:.1%} of the clients do worse at all, some perhaps by chance."
    return Finding(f"Mean gain over {baseline}", unit.number(mean, True) + _points(unit), best.name, detail)


def _lead(results: Results, best: Entry, second: Entry, name: str, unit: Unit) -> str:
    """The lead over the runner-up. It is clear only if neither the seeds nor the test samples can explain it."""
    lead, samples = results.lead(best, second, name)
    if lead is None:
        return f"It shares no seed with {second.name}, the next."
    if abs(lead.mean) < 1e-12:
        return f"Level with {second.name}."
    text = f"Ahead of {second.name} by {unit.number(lead.mean)}{_points(unit)}"
    if may_be_chance(lead, samples):
        return f"{text}, which may be chance."
    if samples is None:
        return f"{text}, {'on one seed' if lead.margin is None else 'over seeds'}; not tested against the samples."
    return f"{text}, more than the test samples {'' if lead.margin is None else 'or the seeds '}can explain."


def _points(unit: Unit) -> str:
    return " points" if unit.symbol else ""


def caveats(results: Results) -> list[str]:
    checks: tuple[Callable[[Results], Iterator[str]], ...]
    checks = (_missing_runs, _other_data, _sampled_local, _no_intervals, _exploded, _rising, _edges, _unequal_passes)
    checks += (_unequal_tries, _undefined, _chosen_over_seeds, _no_target, _tuned_in_private)
    return [note for check in checks for note in check(results)]


def passes_of(entry: Entry) -> float:
    """The mean number of passes over the training data, or NaN."""
    return statistics.fmean([part.passes for part in entry.parts] or [math.nan])


def _missing_runs(results: Results) -> Iterator[str]:
    lost: dict[str, list[Entry]] = {}
    for entry in results.candidates:
        if entry.place is not None and entry.failures:
            lost.setdefault(entry.name, []).append(entry)
            continue
        for error in dict.fromkeys(entry.failures.values()):
            seeds = [str(seed) for seed, own in entry.failures.items() if own == error]
            yield f"{entry} failed with seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}. {error}"
    for name, (first, *others) in lost.items():
        total, (error,) = sum(entry.name == name for entry in results.candidates), first.failures.values()
        yield f"{1 + len(others)} of the {total} runs of {name} failed, such as {first}. {error}"
    if waiting := sum(entry.unfinished for entry in results.candidates):
        yield f"{waiting} of the runs have not finished. Repeating the command continues them."


def _other_data(results: Results) -> Iterator[str]:
    if not results.has_same_data:
        yield "Runs with the same seed saw different data, so their scores are not comparable."


def _sampled_local(results: Results) -> Iterator[str]:
    local = results.baseline
    config = saved_config(local.runs[0].folder) if local and local.runs and local.runs[0].algorithm == "Local" else None
    if local is None or not isinstance(config, dict) or "trainer" not in config:
        return
    sampled = config["trainer"].get("participation", 1) < 1 or config["trainer"].get("clients_per_round")
    if sampled and not arguments_of(config, "algorithm").get("everyone"):
        yield (
            f"Under {local.name}, a client trained only when it was sampled, which inflates the gains over it. "
            "`Local: {everyone: true}` trains every client in every round."
        )


def _no_intervals(results: Results) -> Iterator[str]:
    if results.has_verdicts or not any(results.gains(entry) for entry in results.entries):
        return
    parts = [part for entry in results.entries for part in entry.parts]
    if not results.is_study:
        cause = "Only `plfed compare` keeps each test sample's result."
    elif not all(part.assessment for part in parts):
        cause = "Some runs kept no result for each test sample; repeating the command adds them from the checkpoints."
    else:
        usual = f"They need a study that was trained with `--metric {results.metric}`."
        cause = next((part.assessment["no_terms"] for part in parts if "no_terms" in part.assessment), usual)
    yield f"The gains have no intervals over test samples, so a small one may be chance. {cause}"


def _exploded(results: Results) -> Iterator[str]:
    """A loss far above that of knowing nothing: an even guess among the classes, or else the first round's."""
    parts = [part for entry in results.entries for part in entry.parts]
    first = [loss for part in parts for loss in part.by_round("train/loss")[:1] if loss > 0]
    classes = max((part.assessment.get("classes") or 0 for part in parts), default=0)
    untrained = max(math.log(classes or 1), min(first, default=0))
    untrained = math.log(classes) if classes and untrained > _EXPLODED * math.log(classes) else untrained
    for entry in results.entries if untrained else ():
        worst: dict[str, float] = {}
        for part in entry.parts:
            for client, loss in part.by_client(f"{results.split}/personal/loss").items():
                if loss > max(_EXPLODED * untrained, worst.get(client, 0)):
                    worst[client] = loss
        if worst:
            client, others = max(worst, key=worst.__getitem__), len(worst) - 1
            more = f" So has that of {others:,} more client{'s' * (others > 1)}." if others else ""
            yield (
                f"Under {entry.name}, the loss of client {client!r} has exploded: {worst[client]:.3g}, where an "
                f"untrained model has about {untrained:.2g}.{more} Lower the learning rate, or clip the gradients."
            )


def _rising(results: Results) -> Iterator[str]:
    sign = results.direction(results.criterion)
    rising, falling = [], []
    for entry in (entry for entry in results.entries if entry.runs):
        scored = statistics.fmean(p.summary["round"] / (p.last_round or 1) for p in entry.parts)
        score, loss = (_curve(entry, name) for name in (results.criterion, "train/loss"))
        if len(score) >= _FEWEST_POINTS:
            rising += [entry.name] * bool(scored > 2 / 3 and _late_rise(sign * score) > _RISE * abs(score[-1]))
        elif len(score) > 1 and scored > 2 / 3 and sign * (score[-1] - score[-2]) > _LAST_STEP * abs(score[-1]):
            rising.append(entry.name)
        elif len(loss) >= _FEWEST_POINTS:
            falling += [entry.name] * bool(_late_rise(-loss) > _FALL * abs(loss[0]))
    for names, what in ((rising, "validation score was still improving"), (falling, "training loss was still falling")):
        if names:
            yield f"At the last round, the {what} under {listed(names)}. More rounds may change the order."


def _curve(entry: Entry, name: str) -> np.ndarray:
    values = stacked([run.by_round(name) for run in entry.runs]).mean(0)
    return values[np.isfinite(values)]


def _late_rise(values: np.ndarray) -> float:
    """How far a line through the last third of a curve rises, or 0 if that may be noise.

    Rounds are correlated, and too few to tell how strongly. So the slope must pass the 5% test of generalised least
    squares under each of several first-order autocorrelations.
    """
    late = values[-max(len(values) // 3, 4) :]
    table = np.c_[np.ones(len(late)), np.linspace(0, 1, len(late)), late]
    for correlation in _CORRELATIONS:
        white = np.r_[table[:1] * math.sqrt(1 - correlation**2), table[1:] - correlation * table[:-1]]
        inverse = np.linalg.inv(white[:, :2].T @ white[:, :2])
        residuals = white[:, 2] - white[:, :2] @ (line := inverse @ white[:, :2].T @ white[:, 2])
        error = math.sqrt(inverse[1, 1] * residuals @ residuals / (len(late) - 2))
        if line[1] <= stats.t.ppf(0.95, len(late) - 2) * error:
            return 0.0
    return float(stats.linregress(table[:, 1], late).slope)


def _edges(results: Results) -> Iterator[str]:
    found = []
    for entry in results.entries:
        picks = entry.chosen or [entry] * bool(entry.runs)
        for option, space in results.tried(entry).items() if picks else ():
            sides = [_side(own.setting[option], space) for own in picks]
            if side := next((side for side in ("low", "high") if sides.count(side) > len(sides) / 2), None):
                found.append(f"{entry.name}'s {option.rpartition('.')[2]} at the {side} end")
    if found:
        yield f"Some chosen values lie at the edge of what was tried, so a better one may lie beyond: {listed(found)}."


def _side(value: Any, space: Any) -> str | None:
    """The end of its range that a value lies at. Nothing lies beyond zero."""
    if isinstance(space, dict):
        scale = math.log if space["log"] else float
        low, high = space["low"], space["high"]
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    elif all(isinstance(own, Real) and not isinstance(own, bool) for own in space) and len(set(space)) > 1:
        low, high = min(space), max(space)
        place = 0.5 if low < value < high else value == high
    else:
        return None
    return "high" if place > 1 - _EDGE else "low" if place < _EDGE and low != 0 else None


def _unequal_passes(results: Results) -> Iterator[str]:
    passes = {entry.name: count for entry in results.entries if math.isfinite(count := passes_of(entry))}
    if passes:
        least, most = min(passes, key=passes.__getitem__), max(passes, key=passes.__getitem__)
        if passes[most] > _UNEQUAL_PASSES * passes[least]:
            yield (
                f"The amounts of training differ: {most} made {passes[most]:,.1f} passes over the data, and {least} "
                f"made {passes[least]:,.1f}."
            )


def _undefined(results: Results) -> Iterator[str]:
    for run in (entry.runs[0] for entry in results.scored[:1]):
        for metric in results.metrics:
            scored = run.by_client(f"{results.split}/personal/{metric}")
            if scored and (lacking := [client for client in run.samples if client not in scored]):
                yield (
                    f"{capitalised(metric_title(metric))} is undefined for {len(lacking):,} of the clients, such as "
                    f"{lacking[0]!r}. Its client mean and its verdicts leave them out."
                )
        itself = Gains([run] * ("auroc" in results.metrics), [run], f"{results.split}/personal/auroc", 1)
        if itself and (shaky := list(itself.clients.query("gain_low == -1").index)):
            yield (
                f"AUROC rests on too few samples of a class for an interval at {len(shaky):,} of the clients, such as "
                f"{shaky[0]!r}. Its client mean counts them in full, so it may swing by chance."
            )


def _unequal_tries(results: Results) -> Iterator[str]:
    tuned = {name: count for name, count in results.tries.items() if count > 1}
    if len(set(tuned.values())) > 1:
        least, most = min(tuned, key=tuned.__getitem__), max(tuned, key=tuned.__getitem__)
        yield f"{most} tried {tuned[most]} settings and {least} {tuned[least]}. `--search` gives each the same number."


def _chosen_over_seeds(results: Results) -> Iterator[str]:
    if results.is_tuned and any(own.place is None and own.setting and len(own.runs) > 1 for own in results.candidates):
        yield (
            "This study chose its settings by the mean over seeds, whose validation samples may be one another's "
            "test samples. Repeat its command to have each seed choose for itself; nothing is trained again."
        )


def _no_target(results: Results) -> Iterator[str]:
    if results.design.target is not None and any(results.to_target(run) is None for run in results.runs):
        yield "Some runs have no score by round, as they were trained with neither `--target` nor validation data."


def _tuned_in_private(results: Results) -> Iterator[str]:
    summaries = [run.summary for run in results.runs if "privacy" in run.summary]
    if any(summary.get("noise") != "secret" for summary in summaries):
        yield "The noise of the private runs follows a seed, so it protects nobody from those who know that seed."
    if summaries:
        yield "Privacy does not cover the scores on this page, which have no noise."
    chooses = results.is_tuned or results.folds or results.design.select == "best"
    if chooses and any(entry.estimate("epsilon") for entry in results.entries):
        yield "ε is that of a single run. It does not cover choosing a setting or a round, or several folds."


def listed(names: Sequence[str], word: str = "and") -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {word} {names[-1]}"
