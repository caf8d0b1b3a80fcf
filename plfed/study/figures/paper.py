"""The figures for a paper, each one column wide: learning curves, and the score against each varied number."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from plfed.study.figures.comparisons import Plotter
from plfed.study.figures.style import Figure
from plfed.study.folder import describe_setting
from plfed.study.units import printable

COLUMN, _POINTS = 3.3, 7.5
_MARKERS = "osD^vPX<>"


def draw_for_paper(plotters: Sequence[Plotter]) -> Iterator[tuple[str, Figure]]:
    """Each figure with its name, from the plotters of a study's cells."""
    design, colours = plotters[0].results.design, plotters[0].colours
    for key, values in design.vary.items():
        lines: dict[str, list[Plotter]] = {}
        for plotter in plotters if len(values) > 1 and all(type(own) in (int, float) for own in values) else ():
            others = {name: own for name, own in plotter.results.cell.items() if name != key}
            lines.setdefault(printable(describe_setting(others)), []).append(plotter)
        for number, (title, own) in enumerate(lines.items(), 1):
            figure, axes = _column(colours, title, _MARKERS)
            _against(axes, key, sorted(own, key=lambda plotter: plotter.results.cell[key]))
            yield f"{key.replace('.', '_')}-{number}", figure
    for cost in ("rounds", "bytes"):
        for number, plotter in enumerate(plotters, 1):
            if plotter.results.curve is not None:
                figure, axes = _column(colours, printable(plotter.results.title), [""])
                plotter.draw_curves(axes, cost)
                yield f"{cost}-{number}" if design.vary else cost, figure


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
