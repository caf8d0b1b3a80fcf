"""One self-contained HTML page for a run or a study."""

import base64
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import yaml

from plfed import __version__
from plfed.study.analysis.records import Record
from plfed.study.analysis.results import Results
from plfed.study.analysis.selection import Entry
from plfed.study.criteria import plain_name
from plfed.study.figures.clients import MAX_CLUSTERS, clusters_of, draw_clusters, draw_partition
from plfed.study.figures.comparisons import Plotter
from plfed.study.figures.gains import MAX_NAMED, draw_gains
from plfed.study.figures.style import Figure, colours_for, save, styled
from plfed.study.folder import describe_setting, study_lock
from plfed.study.reporting.client_tables import ClientTable
from plfed.study.reporting.findings import findings
from plfed.study.reporting.tables import Table
from plfed.study.units import Unit, metric_title, printable
from plfed.utils.atomic import replace_file

_LISTED_CLIENTS = 50


def write_report(
    folder: str | Path,
    output: str | Path | None = None,
    metric: str | list[str] | None = None,
    baseline: str | Path | None = None,
) -> Path:
    """Write ``report.html``, with its figures as PNG and PDF in ``figures/`` beside it. Returns the page's path.

    Args:
        folder: The folder of a run or of a study.
        output: The page's file, or a folder for it. The default is ``folder``.
        metric: The metric to show. The default is the study's, or the model's first.
        baseline: For a single run, a run on the same data to measure each client's gain against.
    """
    results = Results(Path(folder), metric, None if baseline is None else Path(baseline))
    page = Path(folder if output is None else output)
    page = page if page.suffix.lower() in (".html", ".htm") else page / "report.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    table = Table(results)
    if results.is_study and metric is None and output is None:
        with study_lock(results.folder):
            table.write(results.folder)
    runs = [run for entry in results.entries for run in entry.runs]
    plotter = _plotter(table)
    with styled():
        images = {
            name: base64.b64encode(save(figure, page.parent / "figures" / name)).decode()
            for name, figure in draw_figures(table).items()
        }

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plfed.study"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "setting": describe_setting}
    html = environment.get_template("report.html.jinja").render(
        name=results.folder.resolve().name,
        data=_data_name(runs[0]) if runs else None,
        results=results,
        table=table,
        metric=metric_title(results.metric),
        colours=plotter.colours,
        images=images,
        runs=runs,
        facts=list(_facts(results, runs)),
        findings=list(findings(results, table.unit)),
        curve=plotter.curve_score(),
        clients=_client_table(results, table.unit),
        settings=list(_settings(results)),
        clusters=[
            {"name": name, "seed": run.seed, "figure": _cluster_figure(number), "members": clusters_of(run)}
            for number, (name, run) in enumerate(_clustered(results))
        ],
        max_named=MAX_NAMED,
        max_clusters=MAX_CLUSTERS,
        configs={entry.name: _config(entry.runs[0]) for entry in results.entries if entry.runs},
        version=__version__,
    )
    replace_file(page, html)
    return page


def draw_figures(table: Table) -> dict[str, Figure]:
    """The figures that the results allow, by name."""
    results, plotter = table.results, _plotter(table)
    runs = [run for entry in results.entries for run in entry.runs]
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


def _data_name(run: Record) -> str | None:
    """The file or the class that the data came from, for a run of the command line."""
    try:
        data = yaml.safe_load(_config(run))["data"]
        path = (data.get("init_args") or {}).get("path")
        return Path(path).name if path else data["class_path"].rpartition(".")[2]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError):
        return None


def _facts(results: Results, runs: list[Record]) -> Iterator[tuple[str, str]]:
    if not runs:
        return
    sizes = runs[0].by_client("train_samples")
    low, high = (pick(part.last_round for run in runs for part in run.parts) for pick in (min, max))
    yield f"{len(runs[0].clients):,}", "clients"
    yield f"{sum(sizes.values()):,.0f}", f"training samples{' in a fold' * bool(results.folds)}"
    if runs[0].samples:
        yield f"{sum(runs[0].samples.values()):,}", f"{'test' if results.split == 'test' else 'validation'} samples"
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
    tried = Counter((entry.name, entry.place) for entry in results.candidates if results.is_study)
    order = {entry.name: position for position, entry in enumerate(results.entries)}
    for entry in sorted(results.candidates, key=lambda entry: order[entry.name]):
        if tried[entry.name, entry.place] > 1 and (entry.place is None or results.is_chosen(entry)):
            value = entry.estimate(results.criterion)
            metric = plain_name(results.criterion.rpartition("/")[2])
            text = "–" if value is None else Unit.of(metric, value.mean).estimate(value)
            yield entry, text, entry.place is None and results.is_chosen(entry)
