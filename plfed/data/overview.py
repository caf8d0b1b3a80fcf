"""Shows who holds what, without training."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from plfed.data.datamodule import FederatedDataModule
from plfed.data.leaks import describe_overlap
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.sources.table import Table as TableSource

_PRINTED_CLIENTS, _PRINTED_CLASSES = 200, 6
_PRINTED_FILES, _PRINTED_COLUMNS = 200, 10_000
_DRAWN_CLIENTS, _DRAWN_CLASSES = 200, 20
_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


class _Holding(NamedTuple):
    client: str
    sizes: tuple[int, ...]
    classes: Counter[int]


def show_partition(datamodule: FederatedDataModule, output: Path | None = None) -> None:
    """Print who holds what and what a table's columns became, and warn of test samples that are trained on too.

    ``output`` is a folder for ``partition.png`` and, where the data is partitioned, ``partition.json``; or the name of
    a ``.png``, ``.svg`` or ``.pdf`` file for the figure alone.
    """
    datamodule.prepare_data()
    datamodule.setup("fit")
    groups, info, read = datamodule._all_clients, datamodule.info, datamodule.target_reader()
    holdings = [
        _Holding(
            client + " (new)" * (group is not datamodule.clients),
            tuple(len(split.get(client, ())) for split in (group.train, group.val, group.test)),
            Counter(read(dataset).long().tolist() if info.num_classes else []),
        )
        for group in groups
        for client, dataset in group.train.items()
    ]
    names = dict(enumerate(info.class_names or ()))
    console = Console(markup=False, highlight=False, emoji=False)
    if isinstance(datamodule, TableSource):
        files, columns = datamodule.describe_columns()
        console.print(_listing(["file", "read as"], files.items(), _PRINTED_FILES), "")
        console.print(_listing(["column", "became"], columns.items(), _PRINTED_COLUMNS), "")
    console.print(_table(holdings, names))
    summary = _summary(holdings, len(datamodule.clients.train))
    for line in filter(None, (*summary, f"Fingerprint: {datamodule.fingerprint}", describe_overlap(groups))):
        console.print(line, soft_wrap=True)
    if output is None:
        return
    output = Path(output)
    figure = output if output.suffix.lower() in _FIGURE_SUFFIXES else output / "partition.png"
    if figure != output and isinstance(datamodule, PartitionedDataModule) and hasattr(datamodule, "rows"):
        datamodule.save_partition(output / "partition.json")
        console.print(f"Wrote {output / 'partition.json'}", soft_wrap=True)
    _draw(holdings, names, figure)
    console.print(f"Wrote {figure}", soft_wrap=True)


def _label(text: str) -> str:
    """Users' text without control characters, which a terminal would obey."""
    return text if text.isprintable() else ascii(text)[1:-1]


def _table(holdings: list[_Holding], names: dict[int, str]) -> Table:
    def cells(held: _Holding) -> list[str]:
        common = [f"{names.get(label, label)}: {count}" for label, count in held.classes.most_common(_PRINTED_CLASSES)]
        more = [f"{len(held.classes) - len(common)} more"] if len(held.classes) > len(common) else []
        return [held.client, *(f"{size:,}" for size in held.sizes), ", ".join(common + more)]

    headings = ["client", "train", "val", "test", "training classes" if holdings[0].classes else ""]
    table = _listing(headings, list(map(cells, holdings)), _PRINTED_CLIENTS)
    for column in table.columns[1:4]:
        column.justify, column.no_wrap = "right", True
    return table


def _summary(holdings: list[_Holding], trained: int) -> Iterator[str]:
    train, val, test = np.array([held.sizes for held in holdings]).T
    who = f"{trained:,} clients" + f" and {len(holdings) - trained:,} newcomers" * (len(holdings) > trained)
    yield f"{who} hold {train.sum():,} training, {val.sum():,} validation and {test.sum():,} test samples."
    yield f"Training samples a client: {train.min():,} to {train.max():,}, median {np.median(train):,g}."
    if test.any() and not test.all():
        yield f"{(test == 0).sum():,} of the clients have no test samples, and get no test score."


def _listing(headings: list[str], rows: Collection[Sequence[str]], limit: int) -> Table:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in islice(rows, limit):
        table.add_row(*(Text(_label(cell)) for cell in row))
    if len(rows) > limit:
        table.add_row(f"{len(rows) - limit:,} more")
    return table


def _draw(holdings: list[_Holding], names: dict[int, str], file: Path) -> None:
    """A bar a client, stacked by class. Of many clients, an even selection by size is drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    title = "Training samples by client"
    if len(holdings) > _DRAWN_CLIENTS:
        title += f" ({_DRAWN_CLIENTS} of {len(holdings):,}, evenly spaced by size)"
        ranked = sorted(holdings, key=lambda held: -held.sizes[0])
        holdings = [ranked[rank] for rank in np.linspace(0, len(ranked) - 1, _DRAWN_CLIENTS, dtype=int)]
    totals = sum((held.classes for held in holdings), Counter[int]())
    labels = sorted(label for label, _ in totals.most_common(_DRAWN_CLASSES))
    colours = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    positions, bottom = np.arange(len(holdings)), np.zeros(len(holdings))
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        bars: list[Any] = []
        for colour, label in enumerate(labels):
            heights = [held.classes[label] for held in holdings]
            bars.append(axes.bar(positions, heights, 0.9, bottom.copy(), color=colours(colour)))
            bottom += heights
        captions = [_label(names.get(label, str(label)))[:30] for label in labels]
        if (rest := [held.classes.total() or held.sizes[0] for held in holdings] - bottom).any():
            bars.append(axes.bar(positions, rest, 0.9, bottom, color="0.3"))
            captions.append("others")
        if labels:
            figure.legend(bars, captions, title="class", loc="outside right upper", frameon=False, fontsize="small")
        ticks = positions[:: 1 + len(holdings) // 51]
        axes.set_xticks(ticks, [_label(holdings[tick].client)[:20] for tick in ticks], rotation=90, fontsize="small")
        axes.set(title=title, xlabel="client", ylabel="samples", xlim=(-1, len(holdings)))
        axes.spines[["top", "right"]].set_visible(False)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
