"""The look that all figures share, and those that compare algorithms: for the report's page and a paper's column."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, cycle, product
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure as PlainFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from plfed.study.criteria import metric_title
from plfed.study.design import describe_setting
from plfed.study.formatting import Unit, byte_size, printable
from plfed.study.intervals import Estimate
from plfed.study.records import Entry, stacked
from plfed.study.results import Gains, Results
from plfed.utils.atomic import replace_file

INK, MUTED, RULE = "#1c2433", "#5f6b7e", "#e4e8ee"
GOOD, BAD, NEUTRAL = "#12917b", "#d9534a", "#8792a4"
WIDTH, COLUMN = 10.0, 3.3  # In inches.
_COLOURS = (
    *("#e08a1e", "#12917b", "#2f6fde", "#c2489b", "#7a5bd6", "#d9534a", "#3fb1d8", "#86a52c", "#8c5a3c", "#173f7a"),
    *("#f2b5a0", "#0b5d4e", "#a9b9f5", "#7d1f5e", "#d4c023", "#8fd6b4", "#a3380f", "#d9a6ee", "#56651a", "#30343c"),
)
_FONTS = ("Inter", "Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans")
_STYLE: dict[Any, dict[str, Any]] = {
    "text": {"color": INK, "parse_math": False},  # A dollar sign in a client's id is a dollar sign.
    "pdf": {"fonttype": 42},
    "axes": {"edgecolor": "#c5ccd8", "labelcolor": MUTED, "grid": True, "grid.axis": "y", "axisbelow": True},
    "axes.spines": {"top": False, "right": False, "left": False},
    "grid": {"color": RULE},
    "xtick": {"color": "#c5ccd8", "labelcolor": MUTED, "minor.size": 0},
    "ytick": {"labelcolor": MUTED, "major.size": 0, "minor.size": 0},
    "legend": {"frameon": False},
    "lines": {"linewidth": 1.9, "solid_capstyle": "round"},
    "figure.constrained_layout": {"use": True, "wspace": 0.05, "hspace": 0.08},
}
_MAX_BUBBLES, _MAX_DOTS, _MAX_POINTS, MAX_NAMED = 25, 150, 1000, 20
_VERDICTS = {"helped": GOOD, "undecided": NEUTRAL, "harmed": BAD}
_POINTS = 7.5  # The size of text in a paper's figures.
_MARKERS, _DASHED = "osD^vPX<>", (0, (3, 3))


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside this block. The user's own matplotlib settings neither apply nor change."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    with matplotlib.style.context("default"), warnings.catch_warnings():
        matplotlib.rc("font", size=10, family=[name for name in _FONTS if name in installed])
        matplotlib.rc("axes", titlesize=10.5, titleweight="bold", titlelocation="left", titlepad=9)
        for group, settings in _STYLE.items():
            matplotlib.rc(group, **settings)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class Figure(PlainFigure):
    """A figure that keeps this look wherever it is saved, and that a notebook shows without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with styled():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=100)
        return image.getvalue()


def colours_for(names: Sequence[str], baseline: str | None = None) -> dict[str, str]:
    """A colour for each name; the baseline is grey."""
    others = [name for name in names if name != baseline]
    palette = _COLOURS[2:] if len(others) == 1 else _COLOURS
    colours = {name: palette[position % len(palette)] for position, name in enumerate(others)}
    return {name: colours.get(name, NEUTRAL) for name in names}


def name_rows(axes: Any, names: Sequence[str]) -> None:
    """Lay the axes out with a named row for each thing, from the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", labelcolor=INK)
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")


def jitter(count: int) -> np.ndarray:
    """Offsets that spread dots evenly across their row, the same every time."""
    return (np.arange(count) * 0.618 % 1 - 0.5) * 0.5


def evenly(count: int, most: int) -> np.ndarray:
    """At most ``most`` evenly spaced positions among ``count``, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def save(figure: Figure, stem: Path) -> bytes:
    """Write the figure as PNG and PDF, and return the PNG."""
    figure.savefig(image := io.BytesIO(), format="png", dpi=200)
    figure.set_layout_engine("none")
    stem.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(page := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    replace_file(stem.with_suffix(".png"), image.getvalue())
    replace_file(stem.with_suffix(".pdf"), page.getvalue())
    return image.getvalue()


class Plotter:
    """Draws the figures of ``results``. Each method returns ``None`` if there is nothing to draw."""

    def __init__(self, results: Results) -> None:
        self.results, self.unit, self.entries = results, results.unit, results.scored
        self.label = self.unit.label(f"{results.split_name.title()} {results.metric_title}")
        grey = results.baseline.name if results.baseline and len(results.entries) > 1 else None
        self.colours = colours_for([entry.name for entry in results.entries], grey)

    def scores(self) -> Figure | None:
        """The leading score and the worst tenth's, with their intervals and a small dot for each seed."""
        if len(self.entries) < 2:
            return None
        results, figure = self.results, Figure(figsize=(WIDTH, 1.0 + 0.4 * len(self.entries)))
        first = "All samples" if results.headline == results.score else "Client mean"
        panels = {results.headline: first, f"{results.score}_worst10": "Worst tenth of clients"}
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
            if results.trivial is not None and (trivial := results.trivial.estimate(name)):
                axes.axvline(trivial.mean * self.unit.scale, color=MUTED, ls=_DASHED, lw=1.2)
            name_rows(axes, list(map(short_name, self.entries)))
            axes.set(title=title, xlabel=self.label)
        return figure

    def curves(self) -> Figure | None:
        """The score against rounds, time and traffic."""
        if self.results.curve is None:
            return None
        entries = [entry for entry in self.results.entries if entry.runs]
        legend_rows = math.ceil(len(entries) / 6) * (len(entries) > 1)
        figure = Figure(figsize=(WIDTH, 3.3 + 0.28 * legend_rows))
        titles = {"rounds": "By round", "seconds": "By time", "bytes": "By traffic"}
        for axes, (cost, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
            self.draw_curves(axes, cost)
            axes.set_title(title)
            axes.yaxis.label.set_visible(cost == "rounds")
        if legend_rows:
            lines = [Line2D([], [], color=self.colours[entry.name], lw=3) for entry in entries]
            columns = math.ceil(len(entries) / legend_rows)
            figure.legend(lines, list(map(short_name, entries)), loc="outside upper center", ncols=columns)
        return figure

    def draw_curves(self, axes: Any, cost: str) -> None:
        """Each algorithm's score against the ``rounds``, ``seconds`` or ``bytes`` so far. A band spans the seeds."""
        name, target = self.results.curve or "", self.results.design.target
        split, metric = name.partition("/")[0], name.rpartition("/")[2].removesuffix("_mean")
        unit = Unit() if split == "train" else self.unit
        sent = ["bytes_up"] if self.results.compresses else ["bytes_up", "bytes_down"]
        drawn: set[bytes] = set()
        for entry in (entry for entry in self.results.entries if entry.runs):
            values = stacked([run.by_round(name) for run in entry.runs]) * unit.scale
            if not (known := np.flatnonzero(np.isfinite(values).all(0))).size:
                continue
            known = known[evenly(len(known), _MAX_POINTS)]
            values, colour, x = values[:, known], self.colours[entry.name], known + 1
            style = (0, (2, 2.5)) if values.round(5).tobytes() in drawn else "-"  # So as not to hide an equal curve.
            drawn.add(values.round(5).tobytes())
            if cost != "rounds":
                spent = [sum(map(run.by_round, sent if cost == "bytes" else [cost])) for run in entry.runs]
                x = stacked(spent).cumsum(1)[:, known].mean(0)  # type: ignore[arg-type]
            if not x.any():
                axes.axhline(values[:, -1].mean(), color=colour, ls=_DASHED, lw=1.4)
                continue
            axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.16, lw=0)
            axes.plot(x, values.mean(0), color=colour, ls=style, lw=1.5, marker="o" if len(x) < 4 else None, ms=4)
        if target is not None and split != "train":
            axes.axhline(target * unit.scale, color=INK, ls=(0, (1, 2)), lw=0.9)
        words = {"train": "Training", "val": "Validation", "test": "Test", "rounds": "Round"}
        words["seconds"] = "Seconds of training"
        words["bytes"] = "Bytes sent, up and down" if sent[1:] else "Bytes uploaded"
        axes.set(xlabel=words[cost], ylabel=unit.label(f"{words[split]} {metric_title(metric)}"))
        if cost == "rounds":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        elif cost == "bytes":
            _label_bytes(axes, 100 if sent[1:] else 10)

    def spread(self) -> Figure | None:
        """Every client's score: as dots, bubbles for ties or a histogram, and in order from the worst."""
        seeds = {entry: [run.by_client(self.results.score).values() for run in entry.runs] for entry in self.entries}
        scores = {entry: np.fromiter(chain(*own), float) * self.unit.scale for entry, own in seeds.items()}
        if not scores or not all(own.size for own in scores.values()):
            return None
        figure = Figure(figsize=(WIDTH, max(3.1, 1.0 + 0.5 * len(scores))))
        cloud, ranked = figure.subplots(1, 2, width_ratios=[1.25, 1])
        scale, bins = self.unit.scale, np.histogram_bin_edges(np.concatenate(list(scores.values())), 40)
        for row, (entry, values) in enumerate(scores.items()):
            colour = self.colours[entry.name]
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
                cloud.scatter(worst.mean * scale, row, 42, "white", marker="D", edgecolor=INK, lw=1.3, zorder=4)
            ordered = np.sort(values)[:: self.results.sign][evenly(len(values), _MAX_POINTS)]
            ranked.stairs(ordered, np.linspace(0, 1, len(ordered) + 1), baseline=None, color=colour, lw=1.9)
        name_rows(cloud, list(map(short_name, self.entries)))
        cloud.use_sticky_edges = False
        cloud.set(title="Each client's score", xlabel=self.label)
        bar = Line2D([], [], color=INK, marker="|", ms=11, mew=1.8, ls="")
        diamond = Line2D([], [], color=INK, marker="D", mfc="white", mew=1.3, ls="")
        place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2, "handletextpad": 0.1}
        cloud.legend([bar, diamond], ["mean", "worst tenth"], ncols=2, columnspacing=0.8, labelcolor=MUTED, **place)
        ranked.axvspan(0, 0.1, color=BAD, alpha=0.08, lw=0)
        ranked.set(title="From the worst client to the best", xlabel="Share of clients", ylabel=self.label, xlim=(0, 1))
        ranked.xaxis.set_major_formatter(PercentFormatter(1))
        return figure

    def privacy(self) -> Figure | None:
        """The score against ε, with a line for each algorithm. A dashed level is an entry without noise."""
        lines: dict[str, list[tuple[float, Estimate]]] = {}
        levels, colours = [], dict[str, str]()
        for entry in self.entries:
            if (value := entry.estimate(self.results.headline)) is None:
                continue
            if not entry.epsilon:
                levels.append((entry, value))
            else:
                lines.setdefault(name := entry.runs[0].algorithm, []).append((entry.epsilon, value))
                colours.setdefault(name, self.colours[entry.name])
        if not lines or len(self.entries) < 2:
            return None
        axes, scale = (figure := Figure(figsize=(WIDTH, 3.8))).subplots(), self.unit.scale
        for name, points in lines.items():
            budgets, values = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            means, margins = np.array([(value.mean, value.margin or 0) for value in values]).T * scale
            axes.plot(budgets, means, "o-", color=colours[name], label=printable(name, 28))
            low, high = self._possible(means - margins), self._possible(means + margins)
            axes.vlines(budgets, low, high, color=colours[name], lw=7, alpha=0.22)
        for entry, value in levels:
            colour = colours.get(entry.runs[0].algorithm, self.colours[entry.name])
            axes.axhline(value.mean * scale, color=colour, ls=_DASHED, lw=1.4, label=f"{short_name(entry)}, no noise")
        axes.set(xscale="log", xlabel="ε (lower is more private)", ylabel=self.label)
        ticks = sorted({float(f"{budget:.2g}") for points in lines.values() for budget, _ in points})
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        figure.legend(loc="outside right center")
        return figure

    def gains(self) -> Figure | None:
        """A panel for each algorithm that can be compared with the baseline."""
        results, unit = self.results, self.unit
        compared = {entry: gains for entry in results.scored if (gains := results.gains(entry))}
        if not compared or results.baseline is None:
            return None
        clients = list(dict.fromkeys(client for gains in compared.values() for client in gains.clients.index))
        named = len(clients) <= MAX_NAMED
        columns = 3 if len(compared) in (5, 6, 9) else min(len(compared), 4)
        rows = math.ceil(len(compared) / columns)
        figure = Figure(figsize=(WIDTH, 0.8 + rows * (0.7 + 0.26 * len(clients) if named else 2.5)))
        panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
        for axes, (entry, gains) in zip(panels.flat, compared.items(), strict=False):
            if named:
                _gains_by_name(axes, gains.clients.reindex(clients), unit)
            else:
                _gains_in_order(axes, gains, unit)
            axes.set_title(short_name(entry), pad=9 if named else 20)
            axes.tick_params(axis="x", labelbottom=True)
        for axes in panels.flat[len(compared) :]:
            axes.remove()
        label = f"Gain over {short_name(results.baseline)}{' (points)' if unit.symbol else ''}"
        figure.supxlabel(label if named else "Clients, from the lowest gain to the highest", size=10, color=MUTED)
        for axes in () if named else panels[:, 0]:
            axes.set_ylabel(label)
        if results.has_verdicts:
            marks = [Line2D([], [], color=colour, marker="o" if named else "s", ls="") for colour in _VERDICTS.values()]
            figure.legend(marks, [*_VERDICTS], loc="outside upper right", ncols=3, labelcolor=MUTED, handletextpad=0.1)
        return figure

    def _possible(self, values: np.ndarray) -> np.ndarray:
        return values.clip(0, 100) if self.unit.symbol else values


def short_name(entry: Entry) -> str:
    return printable(entry.name, 28)


def _label_bytes(axes: Any, widest_linear: float) -> None:
    low, high = axes.dataLim.intervalx
    if not math.isfinite(high) or high <= 1:
        axes.set(xticks=[], xlabel="Nothing is sent")
        return
    if low > 0 and high / low > widest_linear:
        axes.set_xscale("log")
        axes.xaxis.get_major_locator().set_params(numticks=5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: byte_size(count)))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _gains_by_name(axes: Any, clients: pd.DataFrame, unit: Unit) -> None:
    rows, colours = np.arange(len(clients)), [_VERDICTS.get(verdict, NEUTRAL) for verdict in clients["verdict"]]
    gain, low, high = clients[["gain", "gain_low", "gain_high"]].to_numpy(float).T * unit.scale
    unbounded = np.isinf(low) | ((low == -unit.scale) & (high == unit.scale))
    axes.hlines(rows, np.where(unbounded, np.nan, low), np.where(unbounded, np.nan, high), colours, lw=2.4, alpha=0.6)
    for row in rows[unbounded]:
        axes.axhline(row, color=NEUTRAL, ls=(0, (1, 2)), lw=1.4)
    axes.scatter(gain, rows, 42, colours, edgecolor="white", lw=0.8, zorder=3)
    axes.axvline(0, color=INK, lw=0.9)
    sizes = ["" if math.isnan(count) else f" ({count:,.0f})" for count in clients["samples"]]
    name_rows(axes, [printable(client, 22) + size for client, size in zip(clients.index, sizes, strict=True)])
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _gains_in_order(axes: Any, gains: Gains, unit: Unit) -> None:
    """A bar for each client and seed. Of many, an even selection is drawn, which keeps both ends."""
    clients = pd.concat(gains.seeds.values()).sort_values(["gain", "gain_low"])
    shown = clients.iloc[evenly(len(clients), _MAX_POINTS)]
    edges, heights = np.linspace(0, 1, len(shown) + 1), shown["gain"].to_numpy() * unit.scale
    for verdict, colour in _VERDICTS.items():
        own = np.where(shown["verdict"] == verdict, heights, 0)
        axes.stairs(own, edges, fill=True, color=colour, alpha=0.45 if verdict == "undecided" else 0.95, lw=0)
    axes.axhline(0, color=NEUTRAL, lw=0.9)
    place = {"xy": (0, 1), "xycoords": "axes fraction", "xytext": (0, 6), "textcoords": "offset points"}
    if gains.has_intervals:
        harmed = axes.annotate(f"{gains.share('harmed'):.0%} harmed", color=BAD, **place)
        after = {"xy": (1, 0), "xycoords": harmed, "xytext": (8, 0), "textcoords": "offset points", "va": "bottom"}
        axes.annotate(f"{gains.share('helped'):.0%} helped", color=GOOD, **after)
    else:
        axes.annotate(f"{gains.share_below:.0%} worse at all", color=MUTED, **place)
    axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@styled()
def draw_for_paper(cells: Sequence[Results]) -> dict[str, Figure]:
    """By name, the learning curves and the score against each varied number, each one column wide."""
    design, plotters = cells[0].design, list(map(Plotter, cells))
    drawn, colours = {}, plotters[0].colours
    for key, values in design.vary.items():
        lines: dict[str, list[Plotter]] = {}
        for plotter in plotters if len(values) > 1 and all(type(own) in (int, float) for own in values) else ():
            others = {name: own for name, own in plotter.results.cell.items() if name != key}
            lines.setdefault(printable(describe_setting(others)), []).append(plotter)
        for number, (title, own) in enumerate(lines.items(), 1):
            figure, axes = _column(colours, title, _MARKERS)
            _against(axes, key, sorted(own, key=lambda plotter: plotter.results.cell[key]))
            drawn[f"{key.replace('.', '_')}-{number}"] = figure
    for cost, (number, plotter) in product(("rounds", "bytes"), enumerate(plotters, 1)):
        if plotter.results.curve is not None:
            figure, axes = _column(colours, printable(plotter.results.title), [""])
            plotter.draw_curves(axes, cost)
            drawn[f"{cost}-{number}" if design.vary else cost] = figure
    return drawn


def _column(colours: Mapping[str, str], title: str, markers: Sequence[str]) -> tuple[Figure, Any]:
    names = [printable(name, 28) for name in colours]
    columns = max(1, min(len(names), 62 // (max(map(len, names)) + 7)))
    figure = Figure(figsize=(COLUMN, 2.2 + 0.15 * math.ceil(len(names) / columns)))
    axes = figure.subplots()
    axes.set_title(title, size=_POINTS, pad=5, wrap=True)
    axes.tick_params(labelsize=_POINTS, pad=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(_POINTS)
    lines = [Line2D([], [], color=own, marker=mark, ms=4) for own, mark in zip(colours.values(), cycle(markers))]
    place = {"handlelength": 1.4, "handletextpad": 0.5, "columnspacing": 1.0, "labelspacing": 0.25}
    figure.legend(lines, names, loc="outside lower center", ncols=columns, fontsize=_POINTS, **place)
    return figure, axes


def _against(axes: Any, key: str, plotters: Sequence[Plotter]) -> None:
    """Each algorithm's mean over seeds, in a band that spans them. A cell that lacks a seed is left out."""
    values = [plotter.results.cell[key] for plotter in plotters]
    for entries, marker in zip(zip(*(own.results.entries for own in plotters), strict=True), cycle(_MARKERS)):
        points = []
        for entry, plotter in zip(entries, plotters, strict=True):
            seeds = [run.summary.get(plotter.results.headline, math.nan) for run in entry.runs if not entry.gaps]
            points.append([figure(seeds or [math.nan]) * plotter.unit.scale for figure in (np.min, np.mean, np.max)])
        (low, mean, high), colour = np.transpose(points), plotters[0].colours[entries[0].name]
        axes.fill_between(values, low, high, color=colour, alpha=0.14, lw=0)
        axes.plot(values, mean, color=colour, marker=marker, ms=4, lw=1.4)
    axes.set_xscale("log" if 0 < 10 * values[0] <= values[-1] else "linear")
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=printable(key), ylabel=plotters[0].label)
