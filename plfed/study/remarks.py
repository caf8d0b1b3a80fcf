"""What a report says in words: its findings, a table's caption and caveats, and the protocol."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from plfed.study.criteria import metric_title
from plfed.study.design import value_of
from plfed.study.formatting import byte_size, capitalised, duration, listed, printable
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


def findings(results: Results) -> Iterator[Finding]:
    """The best score, what the worst tenth gets, and who is helped or else what it cost."""
    entries = results.scored if results.is_study else results.scored[-1:]
    if not entries:
        return
    several, metric, unit = len(entries) > 1, results.metric_title, results.unit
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
            detail = _lead(results, best, ranked[1][1], name) if len(ranked) > 1 else alone
            title += ", client mean" * (name == results.headline and not pooled)
            yield Finding(title, unit.number(mean) + unit.symbol, best.name, detail)

    federated = [entry for entry in entries if results.gains(entry) and entry.runs[0].algorithm != "Pooled"]
    if federated and results.baseline and results.has_verdicts:
        yield _most_helped(results, federated, results.baseline.name)
    elif federated and results.baseline:
        gains = {entry: gain.mean for entry in federated if (gain := results.gains(entry).mean)}
        best = max(gains, key=gains.__getitem__)
        detail = f"{results.gains(best).share_below:.1%} of the clients do worse at all, some perhaps by chance."
        yield Finding(f"Mean gain over {results.baseline.name}", unit.points(gains[best], True), best.name, detail)
    elif not several:
        summary = entries[0].runs[0].summary
        detail = f"Up and down, in {duration(summary['seconds'])} of training."
        yield Finding("Traffic", byte_size(summary["bytes"]), entries[0].name, detail)


def _most_helped(results: Results, entries: list[Entry], baseline: str) -> Finding:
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


def _lead(results: Results, best: Entry, second: Entry, name: str) -> str:
    """The lead over the runner-up. It is clear only if neither the seeds nor the test samples can explain it."""
    lead, samples = results.lead(best, second, name)
    if lead is None:
        return f"It shares no seed with {second.name}, the next."
    if abs(lead.mean) < 1e-12:
        return f"Level with {second.name}."
    text = f"Ahead of {second.name} by {results.unit.points(lead.mean)}"
    if may_be_chance(lead, samples):
        return f"{text}, which may be chance."
    if samples is None:
        return f"{text}, {'on one seed' if lead.margin is None else 'over seeds'}; not tested against the samples."
    return f"{text}, more than the test samples {'' if lead.margin is None else 'or the seeds '}can explain."


def caption(results: Results) -> Iterator[str]:
    """The sentences that say what a cell's table holds."""
    when = "after the last round" if results.design.select == "last" else "at its best validation round"
    folds = f", by {results.folds}-fold cross-validation" * bool(results.folds)
    yield f"{capitalised(results.split_name)} {results.metric_title} of each client's own model {when}{folds}."
    if results.is_tuned:
        yield f"Settings were chosen by {results.criterion_title}{', within each fold' * bool(results.folds)}."
    if any(len(entry.runs) > 1 for entry in results.entries):
        yield "A score is the mean over seeds with its 95% interval, which covers the seeds alone."
    if results.has_verdicts:
        yield "A gain is the mean over clients, with a paired 95% interval that covers the draw of the test samples."
        yield "A client is helped or harmed if its own interval leaves out zero."
    if results.design.target is not None:
        yield target_caption(results)


def paper_caption(measures: Iterable[str]) -> str:
    return (
        f"{capitalised(listed(dict.fromkeys(measures)))}: the mean ± the standard deviation over seeds. Bold marks the "
        "best of a column, and each method that the seeds or the test samples cannot tell from it (paired, at 95%)."
    )


def target_caption(results: Results) -> str:
    split = "test" if (results.curve or "").startswith("test/") else "validation"
    return (
        f"The rounds, and the bytes sent up and down, until the {split} {results.metric_title} first reaches "
        f"{results.unit.number(results.design.target or 0)}{results.unit.symbol}: the mean, if all seeds do."
    )


def caveats(results: Results) -> list[str]:
    """What a reader must know before trusting a table: runs that are missing, and comparisons that are unfair."""
    checks = _missing_runs, _doubtful_gains, _exploded, _rising, _edges, _unequal_effort, _undefined, _limits_of_design
    return [note for check in checks for note in check(results)]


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


def _doubtful_gains(results: Results) -> Iterator[str]:
    if not results.has_same_data:
        yield "Runs with the same seed saw different data, so their scores are not comparable."
    local = results.baseline
    config = results.configs[local] if local and local.runs and local.runs[0].algorithm == "Local" else {}
    sampled = (value_of(config, "trainer.participation") or 1) < 1 or value_of(config, "trainer.clients_per_round")
    if local and sampled and not value_of(config, "algorithm.everyone"):
        yield (
            f"Under {local.name}, a client trained only when it was sampled, which inflates the gains over it. "
            "`Local: {everyone: true}` trains every client in every round."
        )
    if results.has_verdicts or not any(results.gains(entry) for entry in results.entries):
        return
    parts = [part for run in results.runs for part in run.parts]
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
        means = (stacked([run.by_round(n) for run in entry.runs]).mean(0) for n in (results.criterion, "train/loss"))
        score, loss = (values[np.isfinite(values)] for values in means)
        if len(score) >= _FEWEST_POINTS:
            rising += [entry.name] * bool(scored > 2 / 3 and _late_rise(sign * score) > _RISE * abs(score[-1]))
        elif len(score) > 1 and scored > 2 / 3 and sign * (score[-1] - score[-2]) > _LAST_STEP * abs(score[-1]):
            rising.append(entry.name)
        elif len(loss) >= _FEWEST_POINTS:
            falling += [entry.name] * bool(_late_rise(-loss) > _FALL * abs(loss[0]))
    for names, what in ((rising, "validation score was still improving"), (falling, "training loss was still falling")):
        if names:
            yield f"At the last round, the {what} under {listed(names)}. More rounds may change the order."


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


def _unequal_effort(results: Results) -> Iterator[str]:
    passes = [(entry.name, entry.passes) for entry in results.entries if math.isfinite(entry.passes)]
    (least, low), (most, high) = (pick(passes, key=itemgetter(1), default=("", 0)) for pick in (min, max))
    if high > _UNEQUAL_PASSES * low:
        yield (
            f"The amounts of training differ: {most} made {high:,.1f} passes over the data, and {least} "
            f"made {low:,.1f}."
        )
    tuned = [(name, count) for name, count in results.tries.items() if count > 1]
    (least, low), (most, high) = (pick(tuned, key=itemgetter(1), default=("", 0)) for pick in (min, max))
    if high > low:
        yield f"{most} tried {high} settings and {least} {low}. `--search` gives each the same number."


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


def _limits_of_design(results: Results) -> Iterator[str]:
    if results.is_tuned and any(own.place is None and own.setting and len(own.runs) > 1 for own in results.candidates):
        yield (
            "This study chose its settings by the mean over seeds, whose validation samples may be one another's "
            "test samples. Repeat its command to have each seed choose for itself; nothing is trained again."
        )
    if results.design.target is not None and any(e.runs and not results.costs_of_target(e)[0] for e in results.entries):
        yield "Some runs have no score by round, as they were trained with neither `--target` nor validation data."
    summaries = [run.summary for run in results.runs if "privacy" in run.summary]
    if any(summary.get("noise") != "secret" for summary in summaries):
        yield "The noise of the private runs follows a seed, so it protects nobody from those who know that seed."
    if summaries:
        yield "Privacy does not cover the scores on this page, which have no noise."
    chooses = results.is_tuned or results.folds or results.design.select == "best"
    if chooses and any(entry.estimate("epsilon") for entry in results.entries):
        yield "ε is that of a single run. It does not cover choosing a setting or a round, or several folds."


def protocol(cells: Sequence[Results]) -> str:
    """What was done, from the runs' own files."""
    runs = [run for cell in cells for run in cell.runs]
    sentences = [*(_data(cells) if runs else ()), *_tuning(cells)]
    if failed := sum(len(own.failures) for cell in cells for own in cell.candidates):
        sentences.append(f"{failed:,} of the runs diverged or failed; a cell that lacks a seed says so.")
    versions = [
        f"{name} {listed(sorted(found))}"
        for name in ("plfed", "torch", "Lightning", "Python")
        if (found := {str(run.summary[key]) for run in runs if (key := f"{name.lower()}_version") in run.summary})
    ]
    return printable(" ".join([*sentences, f"The runs used {listed(versions)}."] if versions else sentences))


def _data(cells: Sequence[Results]) -> Iterator[str]:
    results, runs = cells[0], [run for cell in cells for run in cell.runs]
    seeds = sorted({run.seed for run in runs})
    sizes = [[size for size in run.by_client("train_samples").values() if size] for run in runs]
    sources = dict.fromkeys(cell.data_name for cell in cells if cell.data_name)
    yield (
        f"Each method trained for {_range(part.last_round for run in runs for part in run.parts)} rounds on "
        f"{_range(map(len, sizes))} clients{f' of {listed(sources)}' if sources else ''}, with "
        f"seed{'s' * (len(seeds) > 1)} {listed(seeds)}."
    )
    if all(cell.has_same_data for cell in cells):
        yield "For each seed, all methods had the same clients and splits."
    partitions = (value_of(config, "data.partition") for cell in cells for config in cell.configs.values())
    if rules := {own["class_path"].rpartition(".")[2] for own in partitions if isinstance(own, dict)}:
        yield f"The partition was {listed(sorted(rules), 'or')}."
    for key, values in results.design.vary.items():
        kept = sorted({own.name for cell in cells for own in cell.candidates if key not in own.cell})
        yield f"{key} was {listed(values, 'or')}{f', which does not apply to {listed(kept)}' if kept else ''}."
    text = f"The clients trained on {_range(map(sum, sizes))} samples"
    if all(validated := [run.parts[0].assessment.get("val_samples", 0) for run in runs]):
        text += f", kept {_range(validated)} more for validation"
    if all(run.samples for run in runs):
        text += f", and were scored on {_range(sum(run.samples.values()) for run in runs)} {results.split_name} samples"
    yield text + f", by {results.folds}-fold cross-validation within each client" * bool(results.folds) + "."


def _tuning(cells: Sequence[Results]) -> Iterator[str]:
    results, by = cells[0], listed(dict.fromkeys(cell.criterion_title for cell in cells))
    tried: dict[str, list[str]] = {}
    for entry in results.entries:
        for option, space in results.tried(entry).items():
            values = ", ".join(map(str, space)) if isinstance(space, list) else f"{space['low']} to {space['high']}"
            tried.setdefault(f"{option.removeprefix('algorithm.')} ({values})", []).append(entry.name)
    if tuned := [count for count in results.tries.values() if count > 1]:
        spaces = [own + f" for {listed(names)}" * (len(names) < len(results.entries)) for own, names in tried.items()]
        places = ["seed"] * results.design.per_seed + ["fold"] * bool(results.folds) + ["column"] * bool(results.cell)
        how = "A search" if any(own.space for own in results.candidates) else "A grid"
        methods = "each tuned method" if len(tuned) < len(results.tries) else "each method"
        yield f"{how} over {'; '.join(spaces)} gave {methods} {_range(tuned)} settings."
        yield f"The one with the best {by} was chosen{f' anew for each {listed(places)}' if places else ''}."
    else:
        yield "No setting was tuned."
    yield f"The {'last round' if results.design.select == 'last' else f'round with the best {by}'} was scored."


def _range(values: Iterable[float]) -> str:
    low, *_, high = sorted(list(values) * 2)
    return f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"
