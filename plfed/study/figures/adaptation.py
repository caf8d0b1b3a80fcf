"""New clients' score against the samples or the epochs that they adapt with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from plfed.study.figures.style import colours_for, save, styled
from plfed.study.units import Unit, capitalised, metric_title

_UNSET = {"samples": "all", "epochs": "default"}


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
