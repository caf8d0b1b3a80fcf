"""The few statements at the top of a report."""

from collections.abc import Iterator
from typing import NamedTuple

from plfed.study.results import Entry, Estimate, Results
from plfed.study.units import Unit, byte_size, duration, metric_title


class Finding(NamedTuple):
    title: str
    value: str
    subject: str
    detail: str


def findings(results: Results, unit: Unit) -> Iterator[Finding]:
    """The best score, what the worst tenth gets, and who is harmed or else what it cost."""
    entries = results.scored if results.is_study else results.scored[-1:]
    if not entries:
        return
    several, metric = len(entries) > 1, metric_title(results.metric)
    titles = {
        results.score: f"Best {metric}" if several else f"{'Test' if results.split == 'test' else 'Val.'} {metric}",
        f"{results.score}_worst10": "Best for the worst tenth" if several else "Worst tenth of clients",
    }
    for name, title in titles.items():
        means = [(value.mean, entry) for entry in entries if (value := entry.estimate(name))]
        if ranked := sorted(means, key=lambda pair: -results.sign * pair[0]):
            mean, best = ranked[0]
            alone = "Pooled over every client's samples." if name == results.score else "The mean of their scores."
            detail = _lead(best, ranked[1][1], name, results.sign, unit) if len(ranked) > 1 else alone
            yield Finding(title, unit.number(mean) + unit.symbol, best.name, detail)

    harms = [(harm.mean, gain.mean, e) for e in entries for gain, harm in [results.gain_and_harm(e)] if gain and harm]
    if harms and results.baseline is not None:
        share, mean, entry = min(harms, key=lambda found: (found[0], -found[1]))
        detail = f"The mean gain over {results.baseline.name} is {unit.number(mean, True)}{_points(unit)}."
        yield Finding(
            "Fewest clients harmed" if len(harms) > 1 else "Clients harmed", f"{share:.1%}", entry.name, detail
        )
    elif not several:
        summary = entries[0].runs[0].summary
        traffic = byte_size(summary["bytes_up"] + summary["bytes_down"])
        yield Finding(
            "Traffic", traffic, entries[0].name, f"Up and down, in {duration(summary['seconds'])} of training."
        )


def _lead(best: Entry, second: Entry, name: str, sign: int, unit: Unit) -> str:
    """The lead over the runner-up, paired by seed, and whether its interval leaves out zero."""
    theirs = {run.seed: run.summary[name] for run in second.runs}
    leads = [sign * (run.summary[name] - theirs[run.seed]) for run in best.runs if run.seed in theirs]
    if not leads:
        return f"It shares no seed with {second.name}, the next."
    lead = Estimate.of(leads)
    if abs(lead.mean) < 1e-12:
        return f"Level with {second.name}."
    text = f"Ahead of {second.name} by {unit.estimate(lead)}{_points(unit)}"
    if lead.margin is None:
        return f"{text}, on one seed."
    return f"{text}." if lead.mean > lead.margin else f"{text}, which may be chance."


def _points(unit: Unit) -> str:
    return " points" if unit.symbol else ""
