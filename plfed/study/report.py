"""A self-contained HTML page for a run or a study, and one for each cell of a study that varies something."""

import base64
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jinja2

from plfed import __version__
from plfed.study.criteria import plain_name
from plfed.study.figures import MAX_NAMED, Plotter, draw_for_paper, draw_gains
from plfed.study.folder import describe_setting, study_lock
from plfed.study.formatting import Unit, metric_title, printable
from plfed.study.overview import Overview, Paper
from plfed.study.records import Entry, Record
from plfed.study.remarks import findings
from plfed.study.results import Results
from plfed.study.run_figures import MAX_CLUSTERS, clusters_of, draw_clusters, draw_partition
from plfed.study.style import Figure, colours_for, save, styled
from plfed.study.tables import ClientTable, Table
from plfed.utils.atomic import replace_file

_LISTED_CLIENTS = 50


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
    if overview.tables[0].results.is_study and metric is None and output is None:
        with study_lock(page):
            overview.write()
    return write_page(overview, page if page.suffix.lower() in (".html", ".htm") else page / "report.html")


def write_page(overview: Overview, page: Path) -> Path:
    """Write the page and its figures. Each cell of a study that has several gets a numbered page beside it."""
    page.parent.mkdir(parents=True, exist_ok=True)
    figures, first = page.parent / "figures", overview.tables[0]
    images = _saved(draw_figures(overview), figures)
    if not overview.varies:
        _write_cell(first, images, page)
        return page
    pages = [page.with_stem(f"{page.stem}-{number + 1}") for number in range(len(overview.tables))]
    for number, (table, own) in enumerate(zip(overview.tables, pages, strict=True), 1):
        _write_cell(table, _saved(_draw_cell(table), figures / f"cell-{number}"), own)
    groups: dict[str, list[str]] = {}
    for name in images:
        kind = name.partition("-")[0]
        groups.setdefault(kind if kind in ("rounds", "bytes") else "varied", []).append(name)
    found = {"pages": [own.name for own in pages], "groups": groups, "images": images, "notes": overview.notes}
    _render("overview", page, overview.paper, **found)
    return page


def _saved(figures: dict[str, Figure], folder: Path) -> dict[str, str]:
    with styled():
        return {name: base64.b64encode(save(figure, folder / name)).decode() for name, figure in figures.items()}


def _render(template: str, page: Path, paper: Paper, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plfed.study"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "setting": describe_setting}
    results, sources = paper.tables[0].results, {table.results.data_name for table in paper.tables}
    html = environment.get_template(f"{template}.html.jinja").render(
        name=results.folder.resolve().name,
        data=sources.pop() if len(sources) == 1 else None,
        paper=paper,
        results=results,
        colours=_plotter(paper.tables[0]).colours,
        version=__version__,
        **values,
    )
    replace_file(page, html)


def _write_cell(table: Table, images: dict[str, str], page: Path) -> None:
    results = table.results
    members = dict.fromkeys(row["member"] for run in results.runs for row in run.clients.values() if "member" in row)
    _render(
        "report",
        page,
        Paper([table]),
        table=table,
        metric=metric_title(results.metric),
        images=images,
        runs=results.runs,
        facts=list(_facts(results)),
        findings=list(findings(results, table.unit)),
        clients=_client_table(results, table.unit),
        members={name: results.score.replace("/personal/", f"/member_{name}/") for name in members},
        settings=list(_settings(results)),
        clusters=[
            {"name": name, "seed": run.seed, "figure": _cluster_figure(number), "members": clusters_of(run)}
            for number, (name, run) in enumerate(_clustered(results))
        ],
        max_named=MAX_NAMED,
        max_clusters=MAX_CLUSTERS,
        configs={entry.name: _config(entry.runs[0]) for entry in results.entries if entry.runs},
    )


def draw_figures(overview: Overview) -> dict[str, Figure]:
    """The figures that the results allow, by name: those for a paper, and those of the page of a single cell."""
    with styled():
        drawn = dict(draw_for_paper(list(map(_plotter, overview.tables))))
    return drawn if overview.varies else _draw_cell(overview.tables[0]) | drawn


def _draw_cell(table: Table) -> dict[str, Figure]:
    results, runs, plotter = table.results, table.results.runs, _plotter(table)
    first = runs[0] if runs and not any("privacy" in run.summary for run in runs) else None  # Its figure counts labels.
    with styled():
        drawn = {name: getattr(plotter, name)() for name in ("scores", "privacy", "curves", "spread")}
        drawn |= {"gains": draw_gains(results, table.unit), "partition": first and draw_partition(first)}
        for number, (_, run) in enumerate(_clustered(results)):
            drawn[_cluster_figure(number)] = draw_clusters(run, results.score, table.unit, plotter.label)
    return {name: figure for name, figure in drawn.items() if figure is not None}


def _plotter(table: Table) -> Plotter:
    results = table.results
    grey = results.baseline.name if results.baseline and len(results.entries) > 1 else None
    return Plotter(results, table.unit, colours_for([entry.name for entry in results.entries], grey))


def _clustered(results: Results) -> list[tuple[str, Record]]:
    return [(entry.name, entry.runs[0]) for entry in results.entries if entry.runs and clusters_of(entry.runs[0])]


def _cluster_figure(number: int) -> str:
    return f"clusters-{number + 1}" if number else "clusters"


def _config(run: Record) -> str:
    path = run.folder / "config.yaml"
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _facts(results: Results) -> Iterator[tuple[str, str]]:
    if not (runs := results.runs):
        return
    sizes = runs[0].by_client("train_samples")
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


def _client_table(results: Results, unit: Unit) -> dict[str, Any] | None:
    """The clients' scores and gains. Of many, those that the best algorithm serves worst."""
    if not results.scored:
        return None
    table = ClientTable(results, unit)
    others = [entry for entry in results.scored if entry is not results.baseline]
    others = [entry for entry in others if entry.runs[0].algorithm != "Pooled"] or others or results.scored
    best = max(others, key=lambda entry: results.sign * statistics.fmean(table.scores[entry].values() or [0]))
    listed = table.clients if len(table.clients) <= _LISTED_CLIENTS else table.from_the_worst(best)[:_LISTED_CLIENTS]
    return {"table": table, "listed": listed, "by": best.name, "gains": bool(results.gains(best))}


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
