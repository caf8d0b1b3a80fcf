"""Each client's gain over the baseline: by name with its interval where clients are few, and in order otherwise."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from plfed.study.analysis.gains import Gains
from plfed.study.analysis.results import Results
from plfed.study.figures.comparisons import short_name
from plfed.study.figures.style import BAD, GOOD, INK, MUTED, NEUTRAL, WIDTH, Figure, evenly
from plfed.study.units import Unit, printable

MAX_NAMED, _MAX_BARS = 20, 1000
_COLOURS = {"helped": GOOD, "undecided": NEUTRAL, "harmed": BAD}


def draw_gains(results: Results, unit: Unit) -> Figure | None:
    """A panel for each algorithm that can be compared with the baseline."""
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
            _by_name(axes, gains.clients.reindex(clients), unit)
        else:
            _in_order(axes, gains, unit)
        axes.set_title(short_name(entry), pad=9 if named else 20)
        axes.tick_params(axis="x", labelbottom=True)
    for axes in panels.flat[len(compared) :]:
        axes.remove()
    label = f"Gain over {short_name(results.baseline)}{' (points)' if unit.symbol else ''}"
    figure.supxlabel(label if named else "Clients, from the lowest gain to the highest", size=10, color=MUTED)
    for axes in () if named else panels[:, 0]:
        axes.set_ylabel(label)
    if results.has_verdicts:
        marks = [Line2D([], [], color=colour, marker="o" if named else "s", ls="") for colour in _COLOURS.values()]
        figure.legend(marks, list(_COLOURS), loc="outside upper right", ncols=3, labelcolor=MUTED, handletextpad=0.1)
    return figure


def _by_name(axes: Any, clients: pd.DataFrame, unit: Unit) -> None:
    rows, colours = np.arange(len(clients)), [_COLOURS.get(verdict, NEUTRAL) for verdict in clients["verdict"]]
    gain, low, high = clients[["gain", "gain_low", "gain_high"]].to_numpy(float).T * unit.scale
    unbounded = np.isinf(low) | ((low == -unit.scale) & (high == unit.scale))
    axes.hlines(rows, np.where(unbounded, np.nan, low), np.where(unbounded, np.nan, high), colours, lw=2.4, alpha=0.6)
    for row in rows[unbounded]:
        axes.axhline(row, color=NEUTRAL, ls=(0, (1, 2)), lw=1.4)
    axes.scatter(gain, rows, 42, colours, edgecolor="white", lw=0.8, zorder=3)
    axes.axvline(0, color=INK, lw=0.9)
    sizes = ["" if math.isnan(count) else f" ({count:,.0f})" for count in clients["samples"]]
    axes.set_yticks(rows, [printable(client, 22) + size for client, size in zip(clients.index, sizes, strict=True)])
    axes.set_ylim(len(clients) - 0.4, -0.6)
    axes.tick_params(axis="y", labelcolor=INK)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")


def _in_order(axes: Any, gains: Gains, unit: Unit) -> None:
    """A bar for each client and seed. Of many, an even selection is drawn, which keeps both ends."""
    clients = pd.concat(gains.seeds.values()).sort_values(["gain", "gain_low"])
    shown = clients.iloc[evenly(len(clients), _MAX_BARS)]
    edges, heights = np.linspace(0, 1, len(shown) + 1), shown["gain"].to_numpy() * unit.scale
    for verdict, colour in _COLOURS.items():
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
