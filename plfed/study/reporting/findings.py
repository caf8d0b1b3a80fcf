"""The few statements at the top of a report."""

from collections.abc import Iterator
from typing import NamedTuple

from plfed.study.analysis.results import Results, may_be_chance
from plfed.study.analysis.selection import Entry
from plfed.study.units import Unit, byte_size, duration, metric_title

_BY_CHANCE = 0.025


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
