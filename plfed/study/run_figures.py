"""The figures of one run's clients: who holds what, which cluster each is in, and how new ones adapt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter, StrMethodFormatter

from plfed.data.io.files import natural_key
from plfed.runs.csv_files import read_csv
from plfed.study.criteria import metric_title
from plfed.study.figures import NEUTRAL, WIDTH, Figure, colours_for, evenly, jitter, name_rows, save, styled
from plfed.study.formatting import Unit, capitalised, printable
from plfed.study.holdings import CLASSES
from plfed.study.records import Entry, Record

_BLUE = "#2f6fde"
_SHADES = LinearSegmentedColormap.from_list("share", ["#f4f6fa", "#8fb4f2", _BLUE, "#12306b"])
_MAX_COLUMNS, _MAX_CLASSES, _MAX_NAMED, MAX_CLUSTERS = 250, 100, 40, 12
_UNSET = {"samples": "all", "epochs": "default"}


def draw_partition(run: Record) -> Figure | None:
    """Each client's training samples and, if they are known, its classes. Of many, an even selection is drawn."""
    if not (sizes := {client: size for client, size in run.by_client("train_samples").items() if size}):
        return None
    counts, totals = dict[str, Counter[str]](), Counter[str]()
    for row in read_csv(run.folder / CLASSES) if (run.folder / CLASSES).exists() else ():
        counts.setdefault(row.get("client", ""), Counter())[row.get("class", "")] = int(row["samples"])
        totals[row.get("class", "")] += int(row["samples"])
    classes = sorted(dict(totals.most_common(_MAX_CLASSES)), key=natural_key)
    clients = sorted(sizes, key=lambda client: -sizes[client])
    if classes and len(clients) > _MAX_NAMED:
        rank = {name: position for position, name in enumerate(classes)}
        tops = {client: [rank.get(name, 0) for name, _ in own.most_common(2)] for client, own in counts.items()}
        clients.sort(key=lambda client: tops.get(client, []))
    elif classes:
        clients = list(sizes)
    shown = [clients[i] for i in evenly(len(clients), _MAX_COLUMNS)]

    height = min(0.5 + 0.2 * len(classes), 3.4)
    figure = Figure(figsize=(WIDTH, 2.3 + height * bool(classes)))
    if classes:
        bars, bottom = figure.subplots(2, sharex=True, height_ratios=[1.1, height])
        shares = [[counts[c][name] / counts[c].total() if c in counts else 0 for c in shown] for name in classes]
        gaps = 1.5 if len(shown) <= _MAX_NAMED and len(classes) <= 30 else 0
        edges = np.arange(len(shown) + 1) - 0.5, np.arange(len(classes) + 1) - 0.5
        mesh = bottom.pcolormesh(*edges, shares, cmap=_SHADES, vmin=0, edgecolor="white", lw=gaps, rasterized=not gaps)
        ticks = range(0, len(classes), 1 + len(classes) // 17)
        bottom.set_yticks(ticks, [printable(classes[tick], 18) for tick in ticks])
        bottom.set(ylabel="Class", ylim=(len(classes) - 0.5, -0.5))
        bottom.grid(False)
        bottom.spines["bottom"].set_visible(False)
        bars.tick_params(axis="x", length=0)
        scale = figure.colorbar(mesh, ax=bottom, pad=0.015, aspect=7 * height, format=PercentFormatter(1, 0))
        scale.outline.set_visible(False)  # type: ignore[operator]
        scale.set_label("Share of its samples")
    else:
        bars = bottom = figure.subplots()
    heights = [sizes[client] for client in shown]
    if len(shown) <= _MAX_NAMED:
        bars.bar(range(len(shown)), heights, 0.8, color=NEUTRAL if classes else _BLUE, lw=0)
        names = [printable(client, 16) for client in shown]
        slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        bottom.set_xticks(range(len(shown)), names, **slanted if max(map(len, names)) * len(names) > 90 else {})
        bottom.set_xlabel("Client")
    else:
        bars.stairs(heights, np.arange(len(shown) + 1) - 0.5, fill=True, color=NEUTRAL if classes else _BLUE)
        some = f"{len(shown)} evenly spaced of " * (len(shown) < len(clients))
        bottom.set(xticks=[], xlabel=f"{some}{len(clients):,} clients, by {'commonest class' if classes else 'size'}")
    bottom.tick_params(axis="x", length=0)
    bars.set(ylabel="Samples", xlim=(-0.5, len(shown) - 0.5))
    if max(heights) > 20 * np.median(heights):
        bars.set(yscale="log", ylim=(min(heights) / 2, None))
        bars.yaxis.set_major_locator(LogLocator(numticks=5))
    else:
        bars.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    bars.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.align_ylabels()
    return figure


def clustered(entries: Sequence[Entry]) -> dict[str, tuple[Entry, dict[str, list[str]]]]:
    """By its figure's name, each entry whose first run found clusters, with their members. The largest comes first."""
    found = []
    for entry in entries:
        members: dict[str, list[str]] = {}
        for client, row in entry.runs[0].clients.items() if entry.runs else ():
            if "cluster" in row:
                members.setdefault(row["cluster"], []).append(client)
        if members:
            found.append((entry, dict(sorted(members.items(), key=lambda pair: -len(pair[1])))))
    return {f"clusters-{number}" if number > 1 else "clusters": own for number, own in enumerate(found, 1)}


def draw_clusters(found: Mapping[str, list[str]], scores: Mapping[str, float], unit: Unit, label: str) -> Figure:
    """The size of the largest clusters, and their members' scores."""
    clusters = list(found.items())[:MAX_CLUSTERS]
    colours = colours_for([name for name, _ in clusters])
    figure = Figure(figsize=(WIDTH, 1.1 + 0.34 * len(clusters)))
    sizes, dots = figure.subplots(1, 2, sharey=True)
    for row, (name, members) in enumerate(clusters):
        sizes.bar_label(sizes.barh(row, len(members), 0.62, color=colours[name]), padding=4)
        values = [scores[client] * unit.scale for client in members if client in scores]
        dots.scatter(values, row + jitter(len(values)), 26, colours[name], alpha=0.6, lw=0)
    sizes.set(title="Size", xlabel="Clients")
    sizes.xaxis.set_major_locator(MaxNLocator(integer=True))
    dots.set(title="Members' scores", xlabel=label)
    for axes in (sizes, dots):
        name_rows(axes, [f"Cluster {printable(name, 16)}" for name in colours])
    return figure


def draw_adaptation(rows: Sequence[Mapping[str, Any]], title: str, stem: Path) -> None:
    """Draw rows of ``samples``, ``epochs`` and scores, if there are several. The other amount gets a line a value."""
    score = next((name for name in rows[0] if "/" in name), None)
    if score is None or len(rows) == 1:
        return
    across, lines = ("samples", "epochs") if len({row["samples"] for row in rows}) > 1 else ("epochs", "samples")
    unit, metric = Unit.of(score, rows[0][score]), metric_title(score.rpartition("/")[2])
    steps = sorted({row[across] for row in rows}, key=lambda amount: (amount is None, amount))
    groups: dict[str, dict[int | None, float]] = {}
    for row in rows:
        label = f"{lines}: {_UNSET[lines] if row[lines] is None else row[lines]}"
        groups.setdefault(label, {})[row[across]] = row.get(score, float("nan")) * unit.scale
    with styled():
        axes = (figure := Figure(figsize=(6.4, 3.8))).subplots()
        for label, colour in colours_for(list(groups)).items():
            axes.plot([groups[label][step] for step in steps], "o-", color=colour, label=label)
        axes.set_xticks(range(len(steps)), [_UNSET[across] if step is None else str(step) for step in steps])
        axes.set(title=title, xlabel=f"{capitalised(across)} a client", ylabel=unit.label(f"Test {metric}"))
        if len(groups) > 1:
            figure.legend(loc="outside right center")
        save(figure, stem)
