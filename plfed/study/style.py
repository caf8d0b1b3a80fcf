"""The look that all figures share, and how they are saved."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure as PlainFigure

from plfed.utils.atomic import replace_file

INK, MUTED, RULE = "#1c2433", "#5f6b7e", "#e4e8ee"
GOOD, BAD, NEUTRAL = "#12917b", "#d9534a", "#8792a4"
WIDTH = 10.0
_COLOURS = (
    *("#e08a1e", "#12917b", "#2f6fde", "#c2489b", "#7a5bd6", "#d9534a", "#3fb1d8", "#86a52c", "#8c5a3c", "#173f7a"),
    *("#f2b5a0", "#0b5d4e", "#a9b9f5", "#7d1f5e", "#d4c023", "#8fd6b4", "#a3380f", "#d9a6ee", "#56651a", "#30343c"),
)
_FONTS = ("Inter", "Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a client's id is a dollar sign.
    "font.size": 10,
    "pdf.fonttype": 42,
    "text.color": INK,
    "axes.edgecolor": "#c5ccd8",
    "axes.labelcolor": MUTED,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titlepad": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": "#c5ccd8",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "xtick.minor.size": 0,
    "legend.frameon": False,
    "lines.linewidth": 1.9,
    "lines.solid_capstyle": "round",
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.08,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside this block. The user's own matplotlib settings neither apply nor change."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = {"font.family": [name for name in _FONTS if name in installed]}
    with matplotlib.style.context(["default", _STYLE | fonts]), warnings.catch_warnings():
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


def jitter(count: int) -> np.ndarray:
    """Offsets that spread dots evenly across their row, the same every time."""
    return (np.arange(count) * 0.618 % 1 - 0.5) * 0.5


def evenly(count: int, most: int) -> np.ndarray:
    """At most ``most`` evenly spaced positions among ``count``, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def save(figure: PlainFigure, stem: Path) -> bytes:
    """Write the figure as PNG and PDF, and return the PNG."""
    figure.savefig(image := io.BytesIO(), format="png", dpi=200)
    figure.set_layout_engine("none")
    stem.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(page := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    replace_file(stem.with_suffix(".png"), image.getvalue())
    replace_file(stem.with_suffix(".pdf"), page.getvalue())
    return image.getvalue()
