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
from plfed.atomic import replace_file
from plfed.study.client_figures import MAX_CLUSTERS, clusters_of, draw_clusters, draw_partition
from plfed.study.figures import Plotter
from plfed.study.findings import findings
from plfed.study.folder import describe_setting, study_lock
from plfed.study.results import Results, RunRecord
from plfed.study.style import colours_for, save, styled
from plfed.study.tables import Table
from plfed.study.units import Unit, metric_title, printable

_LISTED_CLIENTS = 50


def write_report(
    folder: str | Path, output: str | Path | None = None, metric: str | None = None, baseline: str | Path | None = None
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
    grey = results.baseline.name if results.baseline and len(results.entries) > 1 else None
    colours = colours_for([entry.name for entry in results.entries], grey)
    clustered = [(entry.name, entry.runs[0]) for entry in results.entries if entry.runs and clusters_of(entry.runs[0])]

    with styled():
        plotter = Plotter(results, table.unit, colours)
        drawn = {name: getattr(plotter, name)() for name in ("scores", "curves", "spread", "gains")}
        drawn["partition"] = draw_partition(runs[0]) if runs else None
        for number, (_, run) in enumerate(clustered):
            drawn[_cluster_figure(number)] = draw_clusters(run, results.score, table.unit, plotter.label)
        images = {
            name: base64.b64encode(save(figure, page.parent / "figures" / name)).decode()
            for name, figure in drawn.items()
            if figure is not None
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
        colours=colours,
        images=images,
        runs=runs,
        facts=list(_facts(results, runs)),
        findings=list(findings(results, table.unit)),
        curve=plotter.curve_score(),
        clients=_client_table(results, table.unit),
        settings=list(_settings(results)),
        clusters=[
            {"name": name, "seed": run.seed, "figure": _cluster_figure(number), "members": clusters_of(run)}
            for number, (name, run) in enumerate(clustered)
        ],
        max_clusters=MAX_CLUSTERS,
        configs={entry.name: _config(entry.runs[0]) for entry in results.entries if entry.runs},
        version=__version__,
    )
    replace_file(page, html)
    return page


def _cluster_figure(number: int) -> str:
    return f"clusters-{number + 1}" if number else "clusters"


def _config(run: RunRecord) -> str:
    path = run.folder / "config.yaml"
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _data_name(run: RunRecord) -> str | None:
    """The file or the class that the data came from, for a run of the command line."""
    try:
        data = yaml.safe_load(_config(run))["data"]
        path = (data.get("init_args") or {}).get("path")
        return Path(path).name if path else data["class_path"].rpartition(".")[2]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError):
        return None


def _facts(results: Results, runs: list[RunRecord]) -> Iterator[tuple[str, str]]:
    if not runs:
        return
    sizes = runs[0].by_client("train_samples")
    low, high = (pick(run.summary["round"] for run in runs) for pick in (min, max))
    yield f"{len(runs[0].clients):,}", "clients"
    yield f"{sum(sizes.values()):,.0f}", "training samples"
    yield (f"{low:,}" if low == high else f"{low:,}–{high:,}"), "round" if high == 1 else "rounds"
    if results.is_study:
        seeds = len({run.seed for run in runs})
        yield str(seeds), "seed" if seeds == 1 else "seeds"


def _client_table(results: Results, unit: Unit) -> dict[str, Any] | None:
    """The clients' scores and gains as means over seeds. Of many, those that the best algorithm serves worst."""
    if not (entries := results.scored):
        return None
    scores = [_mean_by_client([run.by_client(results.score) for run in entry.runs]) for entry in entries]
    gains = [_mean_by_client(list(results.gains(entry).values())) for entry in entries]
    others = [position for position, entry in enumerate(entries) if entry is not results.baseline] or [0]
    best = max(others, key=lambda position: results.sign * statistics.fmean(scores[position].values() or [0]))
    clients = list(scores[best])
    if len(clients) > _LISTED_CLIENTS:
        clients.sort(key=lambda client: gains[best].get(client, results.sign * scores[best][client]))
    sizes = _mean_by_client([run.by_client("train_samples") for run in entries[best].runs])

    def cell(client: str, own: dict[str, float], gain: dict[str, float]) -> tuple[str, str, int]:
        if client not in gain:
            return (unit.number(own[client]) if client in own else "–"), "", 0
        side = (gain[client] > 1e-12) - (gain[client] < -1e-12)
        return unit.number(own[client]), unit.number(gain[client], signed=True), side

    rows = [
        (client, f"{sizes[client]:,.0f}", [cell(client, *pair) for pair in zip(scores, gains, strict=True)])
        for client in clients[:_LISTED_CLIENTS]
    ]
    return {"rows": rows, "total": len(clients), "by": entries[best].name, "gains": bool(gains[best])}


def _mean_by_client(seeds: list[dict[str, float]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for own in seeds:
        for client, value in own.items():
            values.setdefault(client, []).append(value)
    return {client: sum(own) / len(own) for client, own in values.items()}


def _settings(results: Results) -> Iterator[tuple[Any, str, bool]]:
    """Every setting with its validation score, and whether it was chosen. Their test scores are never shown."""
    tried = Counter(entry.name for entry in results.candidates if results.is_study)
    for entry in (entry for entry in results.candidates if tried[entry.name] > 1):
        value = entry.estimate(results.criterion)
        text = "–" if value is None else Unit.of(results.criterion, value.mean).estimate(value)
        yield entry, text, any(entry is chosen for chosen in results.entries)
