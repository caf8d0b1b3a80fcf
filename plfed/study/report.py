"""A self-contained HTML page for a run or a study, and one for each cell of a study that varies something."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from plfed import __version__
from plfed.study.criteria import plain_name
from plfed.study.design import describe_setting
from plfed.study.figures import MAX_NAMED, Figure, Plotter, draw_for_paper, save, styled
from plfed.study.folder import study_lock
from plfed.study.formatting import Unit, printable
from plfed.study.records import Entry
from plfed.study.remarks import findings, protocol
from plfed.study.results import Results
from plfed.study.run_figures import MAX_CLUSTERS, clustered, draw_clusters, draw_partition
from plfed.study.tables import ClientTable, Overview, Table
from plfed.utils.atomic import replace_file

_HTML = Environment(loader=PackageLoader("plfed.study"), autoescape=True, undefined=StrictUndefined, lstrip_blocks=True)
_HTML.filters |= {"printable": printable, "setting": describe_setting}
_HTML.globals |= {"version": __version__, "max_named": MAX_NAMED, "max_clusters": MAX_CLUSTERS}


def write_report(
    folder: str | Path,
    output: str | Path | None = None,
    metric: str | list[str] | None = None,
    baseline: str | Path | None = None,
    target: float | None = None,
    mode: Literal["min", "max"] | None = None,
) -> Path:
    """Write ``report.html``, with its figures as PNG and PDF in ``figures/`` beside it. Returns the page's path.

    Args:
        folder: The folder of a run or of a study.
        output: The page's file, or a folder for it. The default is ``folder``.
        metric: The metric to show. The default is the study's, or the model's first.
        baseline: What gains are measured against: an algorithm of a study, or for a single run another run's folder.
        target: A score, for the rounds and bytes that are needed to reach it.
        mode: Whether ``min`` or ``max`` is better, for a metric whose direction plfed does not know.
    """
    overview = Overview(Path(folder), metric=metric, baseline=baseline, target=target, mode=mode)
    page = Path(folder if output is None else output)
    if overview.cells[0].is_study and metric is None and output is None:
        with study_lock(page):
            overview.write()
    return write_page(overview, page if page.suffix.lower() in (".html", ".htm") else page / "report.html")


def write_page(overview: Overview, page: Path) -> Path:
    """Write the page and its figures. Each cell of a study that has several gets a numbered page beside it."""
    page.parent.mkdir(parents=True, exist_ok=True)
    images = _saved(draw_figures(overview), figures := page.parent / "figures")
    if not overview.varies:
        return _write_cell(overview.tables[0], images, page)
    pages = []
    for number, table in enumerate(overview.tables, 1):
        own = _saved(_draw_cell(table.results), figures / f"cell-{number}")
        pages.append(_write_cell(table, own, page.with_stem(f"{page.stem}-{number}")))
    groups: dict[str, list[str]] = {}
    for name in images:
        kind = name.partition("-")[0]
        groups.setdefault(kind if kind in ("rounds", "bytes") else "varied", []).append(name)
    return _render("overview", page, overview.cells, overview=overview, pages=pages, groups=groups, images=images)


def draw_figures(overview: Overview) -> dict[str, Figure]:
    """The figures that the results allow, by name: those of the page of a single cell, and those for a paper."""
    return ({} if overview.varies else _draw_cell(overview.cells[0])) | draw_for_paper(overview.cells)


@styled()
def _draw_cell(results: Results) -> dict[str, Figure]:
    plotter = Plotter(results)
    drawn = {name: getattr(plotter, name)() for name in ("scores", "privacy", "curves", "spread", "gains")}
    if results.runs and not any("privacy" in run.summary for run in results.runs):  # Its figure counts labels.
        drawn["partition"] = draw_partition(results.runs[0])
    for name, (entry, clusters) in clustered(results.entries).items():
        drawn[name] = draw_clusters(clusters, entry.runs[0].by_client(results.score), results.unit, plotter.label)
    return {name: figure for name, figure in drawn.items() if figure is not None}


def _saved(figures: dict[str, Figure], folder: Path) -> dict[str, str]:
    return {name: base64.b64encode(save(figure, folder / name)).decode() for name, figure in figures.items()}


def _render(template: str, page: Path, cells: Sequence[Results], **values: Any) -> Path:
    results, sources = cells[0], {cell.data_name for cell in cells}
    values |= {"name": results.folder.resolve().name, "data": sources.pop() if len(sources) == 1 else None}
    values |= {"results": results, "protocol": protocol(cells), "colours": Plotter(results).colours}
    replace_file(page, _HTML.get_template(f"{template}.html.jinja").render(values))
    return page


def _write_cell(table: Table, images: dict[str, str], page: Path) -> Path:
    results = table.results
    members = dict.fromkeys(row["member"] for run in results.runs for row in run.clients.values() if "member" in row)
    configs = {entry.name: entry.runs[0].folder / "config.yaml" for entry in results.entries if entry.runs}
    sections = {
        "facts": list(_facts(results)) if results.runs else [],
        "findings": list(findings(results)),
        "clients": ClientTable(results) if results.scored else None,
        "members": {name: results.score.replace("/personal/", f"/member_{name}/") for name in members},
        "clusters": clustered(results.entries),
        "settings": list(_settings(results)),
        "configs": {name: own.read_text("utf-8", "replace") if own.exists() else "" for name, own in configs.items()},
    }
    return _render("report", page, [results], table=table, images=images, **sections)


def _facts(results: Results) -> Iterator[tuple[str, str]]:
    runs, sizes = results.runs, results.runs[0].by_client("train_samples")
    low, high = (pick(part.last_round for run in runs for part in run.parts) for pick in (min, max))
    yield f"{len(runs[0].clients):,}", "clients"
    yield f"{sum(sizes.values()):,.0f}", f"training samples{' in a fold' * bool(results.folds)}"
    if runs[0].samples:
        yield f"{sum(runs[0].samples.values()):,}", f"{results.split_name} samples"
    yield (f"{low:,}" if low == high else f"{low:,}–{high:,}"), "round" if high == 1 else "rounds"
    if results.is_study:
        seeds = len({run.seed for run in runs})
        yield str(seeds), "seed" if seeds == 1 else "seeds"
    if results.folds:
        yield str(results.folds), "folds"


def _settings(results: Results) -> Iterator[tuple[Entry, str, bool]]:
    """The settings with their validation scores, and whether each was chosen. Their test scores are never shown.

    Where each seed and fold chose for itself, only the choices are listed.
    """
    order = {entry.name: position for position, entry in enumerate(results.entries)}
    for entry in sorted(results.candidates, key=lambda entry: order[entry.name]):
        if results.tries[entry.name] > 1 and (entry.place is None or results.is_chosen(entry)):
            value = entry.estimate(results.criterion)
            metric = plain_name(results.criterion.rpartition("/")[2])
            text = "–" if value is None else Unit.of(metric, value.mean).estimate(value)
            yield entry, text, entry.place is None and results.is_chosen(entry)
