"""The figures that compare algorithms: final scores, curves, the spread over clients and their gains."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from plfed.study.results import Entry, Results, RunRecord
from plfed.study.style import BAD, GOOD, INK, MUTED, NEUTRAL, WIDTH, jitter
from plfed.study.units import Unit, byte_size, metric_title, printable

_MAX_BUBBLES, _MAX_DOTS, _MAX_POINTS = 25, 150, 1000


class Plotter:
    """Draws the figures of ``results``. Each method returns ``None`` if there is nothing to draw."""

    def __init__(self, results: Results, unit: Unit, colours: Mapping[str, str]) -> None:
        self.results, self.unit, self.colours, self.entries = results, unit, colours, results.scored
        split = "Test" if results.split == "test" else "Validation"
        self.label = unit.label(f"{split} {metric_title(results.metric)}")

    def scores(self) -> Figure | None:
        """The pooled score and the worst tenth's, with their intervals and a small dot for each seed."""
        if len(self.entries) < 2:
            return None
        figure = Figure(figsize=(WIDTH, 1.0 + 0.4 * len(self.entries)))
        panels = {self.results.score: "All samples", f"{self.results.score}_worst10": "Worst tenth of clients"}
        for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
            for row, entry in enumerate(self.entries):
                if (value := entry.estimate(name)) is None:
                    continue
                colour, mean, margin = self.colours[entry.name], value.mean, value.margin or 0
                seeds = [run.summary[name] * self.unit.scale for run in entry.runs]
                ends = np.array([mean - margin, mean + margin]) * self.unit.scale
                axes.plot(self._possible(ends), [row, row], color=colour, lw=7, alpha=0.22)
                axes.scatter(seeds, [row] * len(seeds), 11, colour, alpha=0.75, lw=0, zorder=3)
                axes.scatter(mean * self.unit.scale, row, 85, colour, edgecolor="white", lw=1.2, zorder=4)
                place = {"xycoords": ("axes fraction", "data"), "va": "center", "weight": "bold"}
                axes.annotate(self.unit.number(mean), (1.02, row), **place)
            self._name_rows(axes)
            axes.set(title=title, xlabel=self.label)
        return figure

    def curve_score(self) -> str | None:
        """The column of ``metrics.csv`` to draw: a score if the runs were scored as they went, or else their loss."""
        runs = [run for entry in self.results.entries for run in entry.runs]
        for name in (f"val/personal/{self.results.metric}", f"test/personal/{self.results.metric}", "train/loss"):
            whole = name.startswith("test/")  # The last rounds alone are no learning curve.
            known = [np.isfinite(run.by_round(name)) for run in runs]
            if any(own.any() and (own.all() or not whole) for own in known):
                return name
        return None

    def curves(self) -> Figure | None:
        """The score against rounds, time and traffic. A band spans the seeds."""
        if (name := self.curve_score()) is None:
            return None
        split, metric = name.partition("/")[0], name.rpartition("/")[2]
        unit = Unit() if split == "train" else self.unit
        entries = [entry for entry in self.results.entries if entry.runs]
        legend_rows = math.ceil(len(entries) / 6) * (len(entries) > 1)
        figure = Figure(figsize=(WIDTH, 3.3 + 0.28 * legend_rows))
        rounds, seconds, traffic = figure.subplots(1, 3, sharey=True)
        costs: dict[Any, Callable[[RunRecord], np.ndarray]] = {
            rounds: lambda run: run.by_round("round"),
            seconds: lambda run: run.by_round("seconds").cumsum(),
            traffic: lambda run: (run.by_round("bytes_up") + run.by_round("bytes_down")).cumsum(),
        }
        drawn: set[bytes] = set()
        for entry in entries:
            values = _stacked([run.by_round(name) for run in entry.runs]) * unit.scale
            if not (known := np.flatnonzero(np.isfinite(values).all(0))).size:
                continue
            known = known[np.unique(np.linspace(0, len(known) - 1, _MAX_POINTS).round().astype(int))]
            values, colour = values[:, known], self.colours[entry.name]
            style = (0, (2, 2.5)) if values.round(5).tobytes() in drawn else "-"  # So as not to hide an equal curve.
            drawn.add(values.round(5).tobytes())
            for axes, cost in costs.items():
                x = _stacked([cost(run) for run in entry.runs])[:, known].mean(0)
                if axes is traffic and not x.any():
                    axes.axhline(values[:, -1].mean(), color=colour, ls=(0, (3, 3)), lw=1.4)
                    continue
                axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.16, lw=0)
                axes.plot(x, values.mean(0), color=colour, ls=style, marker="o" if len(x) < 4 else None, ms=4)
        words = {"train": "Training", "val": "Validation", "test": "Test"}
        rounds.set(title="By round", xlabel="Round", ylabel=unit.label(f"{words[split]} {metric_title(metric)}"))
        rounds.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        seconds.set(title="By time", xlabel="Seconds of training")
        traffic.set(title="By traffic", xlabel="Bytes sent, up and down")
        _label_bytes(traffic)
        if legend_rows:
            lines = [Line2D([], [], color=self.colours[entry.name], lw=3) for entry in entries]
            figure.legend(lines, list(map(_name, entries)), loc="outside upper center", ncols=min(len(entries), 6))
        return figure

    def spread(self) -> Figure | None:
        """Every client's score: as dots, bubbles for ties or a histogram, and in order from the worst."""
        scores = {entry.name: self._client_scores(entry) for entry in self.entries}
        if not scores or not all(own.size for own in scores.values()):
            return None
        figure = Figure(figsize=(WIDTH, max(3.1, 1.0 + 0.5 * len(scores))))
        cloud, ranked = figure.subplots(1, 2, width_ratios=[1.25, 1])
        bins = np.histogram_bin_edges(np.concatenate(list(scores.values())), 40)
        for row, entry in enumerate(self.entries):
            values, colour = scores[entry.name], self.colours[entry.name]
            distinct, ties = np.unique(values, return_counts=True)
            if len(distinct) <= _MAX_BUBBLES and len(values) > 2 * len(distinct):
                cloud.scatter(distinct, [row] * len(ties), 12 + 700 * ties / len(values), colour, alpha=0.55, lw=0)
            elif len(values) <= _MAX_DOTS:
                cloud.scatter(values, row + jitter(len(values)), 22, colour, alpha=0.55, lw=0)
            else:
                counts = np.histogram(values, bins)[0]
                heights = 0.74 * counts / counts.max()
                cloud.bar(bins[:-1], heights, np.diff(bins), row - heights / 2, align="edge", color=colour, alpha=0.6)
            cloud.plot([values.mean()] * 2, [row - 0.3, row + 0.3], color=INK, lw=1.8, solid_capstyle="butt")
            if worst := entry.estimate(f"{self.results.score}_worst10"):
                cloud.scatter(
                    worst.mean * self.unit.scale, row, 42, "white", marker="D", edgecolor=INK, lw=1.3, zorder=4
                )
            shares, ordered = _in_order(values, self.results.sign)
            ranked.stairs(ordered, shares, baseline=None, color=colour, lw=1.9)
        self._name_rows(cloud)
        cloud.use_sticky_edges = False
        cloud.set(title="Each client's score", xlabel=self.label)
        marks = [
            Line2D([], [], color=INK, marker="|", ms=11, mew=1.8, ls=""),
            Line2D([], [], color=INK, marker="D", mfc="white", mew=1.3, ls=""),
        ]
        place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2, "handletextpad": 0.1}
        cloud.legend(marks, ["mean", "worst tenth"], ncols=2, columnspacing=0.8, labelcolor=MUTED, **place)
        ranked.axvspan(0, 0.1, color=BAD, alpha=0.08, lw=0)
        ranked.set(title="From the worst client to the best", xlabel="Share of clients", ylabel=self.label, xlim=(0, 1))
        ranked.xaxis.set_major_formatter(PercentFormatter(1))
        return figure

    def gains(self) -> Figure | None:
        """A panel for each algorithm, with the clients in order of their gain over the baseline."""
        results = self.results
        entries = [entry for entry in self.entries if results.gains(entry)]
        if not entries or results.baseline is None:
            return None
        columns = 3 if len(entries) in (5, 6, 9) else min(len(entries), 4)
        rows = math.ceil(len(entries) / columns)
        figure = Figure(figsize=(WIDTH, 0.5 + 2.5 * rows))
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, entry in zip(panels.flat, entries, strict=False):
            values = np.array([gain for own in results.gains(entry).values() for gain in own.values()])
            shares, ordered = _in_order(values * self.unit.scale, 1)
            for part, colour in ((ordered.clip(max=0), BAD), (ordered.clip(min=0), GOOD)):
                axes.stairs(part, shares, fill=True, color=colour, alpha=0.85, lw=0)
            axes.axhline(0, color=NEUTRAL, lw=0.9)
            axes.set_title(_name(entry), pad=20)
            place = {"xy": (0, 1), "xycoords": "axes fraction", "xytext": (0, 6), "textcoords": "offset points"}
            harmed = axes.annotate(f"{(values < 0).mean():.0%} harmed", color=BAD, **place)
            after = {"xy": (1, 0), "xycoords": harmed, "xytext": (8, 0), "textcoords": "offset points", "va": "bottom"}
            axes.annotate(f"{(values > 0).mean():.0%} helped", color=GOOD, **after)
            axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        for axes in panels.flat[len(entries) :]:
            axes.remove()
        for axes in panels[:, 0]:
            axes.set_ylabel(f"Gain over {_name(results.baseline)}{' (points)' if self.unit.symbol else ''}")
        figure.supxlabel("Clients, from the most harmed to the most helped", size=10, color=MUTED)
        return figure

    def _client_scores(self, entry: Entry) -> np.ndarray:
        return np.array([v for run in entry.runs for v in run.by_client(self.results.score).values()]) * self.unit.scale

    def _possible(self, values: np.ndarray) -> np.ndarray:
        return values.clip(0, 100) if self.unit.symbol else values

    def _name_rows(self, axes: Any) -> None:
        axes.set_yticks(range(len(self.entries)), list(map(_name, self.entries)))
        axes.tick_params(axis="y", labelcolor=INK, pad=8)
        axes.set_ylim(len(self.entries) - 0.45, -0.55)
        axes.grid(False, axis="y")
        axes.grid(True, axis="x")


def _name(entry: Entry) -> str:
    return printable(entry.name, 28)


def _stacked(series: list[np.ndarray]) -> np.ndarray:
    """The rounds that every seed reached, a row a seed."""
    length = min(map(len, series))
    return np.stack([own[:length] for own in series])


def _in_order(values: np.ndarray, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The edges of equal shares of the clients, and their values from the worst. Many are thinned, keeping the ends."""
    ordered = np.sort(values)[::sign]
    ordered = ordered[np.linspace(0, len(ordered) - 1, min(len(ordered), _MAX_POINTS)).round().astype(int)]
    return np.linspace(0, 1, len(ordered) + 1), ordered


def _label_bytes(axes: Any) -> None:
    low, high = axes.dataLim.intervalx
    if not math.isfinite(high) or high <= 1:
        axes.set(xticks=[], xlabel="Nothing is sent")
        return
    if low > 0 and high / low > 100:
        axes.set_xscale("log")
        axes.xaxis.get_major_locator().set_params(numticks=5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: byte_size(count)))
    axes.xaxis.set_minor_formatter(NullFormatter())
