"""How numbers, names and tables are shown in Markdown, LaTeX and the terminal. Users' text stays plain text."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from plfed.study.intervals import SHARES, Estimate

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"ε": r"$\varepsilon$", "α": r"$\alpha$", "β": r"$\beta$", "λ": r"$\lambda$", "μ": r"$\mu$", "`": "{}`"},
    **{"↑": r"$^{\uparrow}$", "↓": r"$^{\downarrow}$"},
}
_ROWS_ON_A_PAGE, _COLUMNS_ON_A_PAGE = 40, 6
_PRINTED = re.compile("[\n -~ßøØæÆœŒłŁ]|[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")  # By any pdfLaTeX.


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

    def points(self, difference: float, signed: bool = False) -> str:
        return self.number(difference, signed) + " points" * bool(self.symbol)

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


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str, limit: int | None = None) -> str:
    """Users' text without control characters, and cut to ``limit``."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return text if limit is None or len(text) <= limit else f"{text[: limit - 1]}…"


class Grid(NamedTuple):
    """A table as text. A cell says whether it is bold, and the first ``text_columns`` are names."""

    headings: list[str]
    rows: list[list[tuple[str, bool]]]
    text_columns: int
    caption: str

    def markdown(self) -> str:
        rule = ["---"] * self.text_columns + ["---:"] * (len(self.headings) - self.text_columns)
        rows = [list(map(markdown, self.headings)), rule, *self._marked(markdown, "**%s**")]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{markdown(self.caption)}\n"

    def latex(self, title: str = "") -> str:
        """With its caption as a comment. A table that needs several pages is a ``longtable``."""
        long, caption = len(self.rows) > _ROWS_ON_A_PAGE, f"{title}: {self.caption}" if title else self.caption
        comment = f"% {printable(caption)} Needs the booktabs{' and longtable packages' if long else ' package'}."
        return f"{comment.replace('±', '+/-')}\n{self._tabular(map(latex, self.headings), long)}\n"

    def latex_float(self) -> str:
        """With its caption, and a line for each part of a heading. A table that is too wide is scaled down."""
        lines = (latex(heading).replace(", ", r"\\{}") for heading in self.headings)
        return "\n".join([
            r"\begin{table}[ht]\centering\%s" % ("small" if len(self.rows) + 1 < _ROWS_ON_A_PAGE else "scriptsize"),
            rf"\caption{{{latex(self.caption)}}}\medskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            self._tabular(rf"\shortstack[r]{{{own}}}" for own in lines) + "}",
            r"\end{table}",
        ])  # fmt: skip

    def _tabular(self, headings: Iterable[str], long: bool = False) -> str:
        head, *body = (" & ".join(cells) + r" \\" for cells in (headings, *self._marked(latex, r"\textbf{%s}")))
        kind, align = "longtable" if long else "tabular", ("l" * self.text_columns).ljust(len(self.headings), "r")
        top = [rf"\begin{{{kind}}}{{{align}}}", r"\toprule", head, r"\midrule", *[r"\endhead"] * long]
        return "\n".join([*top, *body, r"\bottomrule", rf"\end{{{kind}}}"])

    def print(self, console: Console) -> None:
        """Print the table, in several parts if it is wider than the terminal."""

        def width(column: int) -> int:
            texts = (*self.headings[column].split(), *(row[column][0] for row in self.rows))
            return min(max(cell_len(printable(text)) for text in texts), console.width // 3) + 2

        for part in self.split(console.width - width(0) - 2, width):
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for position, heading in enumerate(part.headings):
                side: JustifyMethod = "left" if position < part.text_columns else "right"
                room = width(self.headings.index(heading)) - 2
                table.add_column(Text(printable(heading)), justify=side, width=room, overflow="fold")
            for row in part.rows:
                table.add_row(*(Text(printable(text), "bold" if best else "") for text, best in row))
            console.print(table)
        console.print(printable(self.caption))

    def split(self, room: int, size: Callable[[int], int] = lambda column: 1) -> Iterator["Grid"]:
        """As tables that each repeat the first column, and whose other columns' sizes add up to ``room`` at most."""
        parts: list[list[int]] = [[0]]
        for column in range(1, len(self.headings)):
            parts += [[0]] * (len(parts[-1]) > 1 and sum(map(size, [*parts[-1][1:], column])) > room)
            parts[-1].append(column)
        for columns in parts:
            headings, rows = [self.headings[c] for c in columns], [[row[c] for c in columns] for row in self.rows]
            yield Grid(headings, rows, sum(column < self.text_columns for column in columns), self.caption)

    def _marked(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [[(bold if best else "%s") % escape(text) for text, best in cells] for cells in self.rows]


def latex_document(grids: Sequence[Grid], protocol: str) -> str:
    """A file that compiles by itself, and that another document can ``\\input``.

    Where pdfLaTeX has no glyph for a character, it prints the character's number.
    """
    floats = [part.latex_float() for grid in grids for part in grid.split(_COLUMNS_ON_A_PAGE)]
    body = "\n\n".join([*floats, rf"\paragraph{{Protocol.}} {latex(protocol)}"])
    rare = {f"{ord(char):04X}" for char in body if not _PRINTED.fullmatch(unicodedata.normalize("NFD", char))}
    return "\n".join([
        "% Compile this file, or input it into a document that loads booktabs and graphicx.",
        r"\expandafter\ifx\csname @nodocument\endcsname\relax\def\plfedend{}\else",
        r"\documentclass{article}\usepackage{booktabs,graphicx}",
        *[r"\providecommand\DeclareUnicodeCharacter[2]{}"] * bool(rare),
        *(rf"\DeclareUnicodeCharacter{{{number}}}{{[U+{number}]}}" for number in sorted(rare)),
        r"\begin{document}\def\plfedend{\end{document}}\fi", "", body, "", r"\plfedend", "",
    ])  # fmt: skip


def markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]|~$]|(?<!\w)_", r"\\\g<0>", printable(text).replace("&", "&amp;").replace("<", "&lt;"))


def latex(text: str) -> str:
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", "".join(_LATEX.get(char, char) for char in printable(text)))


def listed(names: Iterable[object], word: str = "and") -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} {word} {last}" if others else last
