"""How numbers and names are shown to a reader."""

import math
from dataclasses import dataclass

from plfed.study.analysis.intervals import Estimate
from plfed.study.analysis.terms import SHARES


@dataclass(frozen=True)
class Unit:
    """A scale and a number of decimals, which all values of a column share."""

    scale: float = 1.0
    decimals: int = 1
    symbol: str = ""

    @classmethod
    def of(cls, metric: str, typical: float = 1.0) -> "Unit":
        """Percent for an accuracy, three decimals for another share, or four significant digits at ``typical``."""
        if "accuracy" in metric and abs(typical) <= 1:
            return PERCENT
        if metric in SHARES and abs(typical) <= 1:
            return cls(decimals=3)
        return cls(decimals=min(max(3 - math.floor(math.log10(abs(typical) or 1)), 0), 12))

    def label(self, name: str) -> str:
        return f"{name} ({self.symbol})" if self.symbol else name

    def number(self, value: float, signed: bool = False) -> str:
        sign, scaled = "+" * signed, value * self.scale
        return f"{scaled:{sign}z,.{self.decimals}f}" if abs(scaled) < 1e9 else f"{scaled:{sign}.2e}"

    def estimate(self, value: Estimate, signed: bool = False) -> str:
        """A mean ± its margin. Where that would take a percentage past 0 or 100, the interval is written out."""
        mean = self.number(value.mean, signed)
        if value.margin is None:
            return mean
        low, high, least = value.mean - value.margin, value.mean + value.margin, -1 if signed else 0
        if self.symbol and (low < least or high > 1):
            return f"{mean} ({self.span(max(low, least), min(high, 1), signed)})"
        return f"{mean} ± {self.number(value.margin)}"

    def span(self, low: float, high: float, signed: bool = True) -> str:
        if not math.isfinite(low) or (low, high) == (-1, 1):
            return "too few samples"
        # An end that rounds to zero keeps its minus, which shows on which side of zero the interval lies.
        ends = [f"-{self.number(-end)}" if end < 0 else self.number(end, signed) for end in (low, high)]
        return " to ".join(ends)


PERCENT = Unit(100, 1, "%")


def byte_size(count: float) -> str:
    power = min(int(math.log10(max(count, 1) / 0.9995) // 3), 5)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def metric_title(metric: str) -> str:
    """A metric's name within a sentence."""
    return metric.upper() if metric in ("rmse", "mae", "mse", "ece", "auroc", "f1", "r2") else metric.replace("_", " ")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str, limit: int | None = None) -> str:
    """Users' text without control characters, and cut to ``limit``."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return text if limit is None or len(text) <= limit else f"{text[: limit - 1]}…"
