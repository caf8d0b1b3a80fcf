"""Users' text as plain text in Markdown and LaTeX, and the frame of a LaTeX table."""

import re
from collections.abc import Iterable, Sequence

from plfed.study.units import printable

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"ε": r"$\varepsilon$"},
}
_ROWS_ON_A_PAGE = 40


def markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]|~$]|(?<!\w)_", r"\\\g<0>", text.replace("&", "&amp;").replace("<", "&lt;"))


def latex(text: str) -> str:
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", "".join(_LATEX.get(char, char) for char in text))


def latex_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int, caption: str) -> str:
    """A table of cells that are LaTeX already. One that needs several pages is a ``longtable``."""
    head, *body = (" & ".join(cells) + r" \\" for cells in (list(map(latex, headings)), *rows))
    long = len(body) > _ROWS_ON_A_PAGE
    kind, align = "longtable" if long else "tabular", "l" * text_columns + "r" * (len(headings) - text_columns)
    comment = f"% {printable(caption)} Needs the booktabs{' and longtable packages' if long else ' package'}."
    top = [comment.replace("±", "+/-"), rf"\begin{{{kind}}}{{{align}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*top, *[r"\endhead"] * long, *body, r"\bottomrule", rf"\end{{{kind}}}", ""])
