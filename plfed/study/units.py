"""How numbers and names are shown to a reader."""

import math
from dataclasses import dataclass

from plfed.study.results import Estimate


@dataclass(frozen=True)
class Unit:
    """A scale and a number of decimals, which all values of a column share."""

    scale: float = 1.0
    decimals: int = 1
    symbol: str = ""

    @classmethod
    def of(cls, metric: str, typical: float = 1.0) -> "Unit":
        """Percent for an accuracy, and otherwise four significant digits at ``typical``."""
        if "accuracy" in metric and abs(typical) <= 1:
            return PERCENT
        return cls(decimals=min(max(3 - math.floor(math.log10(abs(typical) or 1)), 0), 12))

    def label(self, name: str) -> str:
        return f"{name} ({self.symbol})" if self.symbol else name

    def number(self, value: float, signed: bool = False) -> str:
        sign, scaled = "+" * signed, value * self.scale
        return f"{scaled:{sign}z,.{self.decimals}f}" if abs(scaled) < 1e9 else f"{scaled:{sign}.2e}"

    def estimate(self, value: Estimate, signed: bool = False) -> str:
        return self.number(value.mean, signed) + ("" if value.margin is None else f" ± {self.number(value.margin)}")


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
