"""``plfed adapt``: reopens a run on its own data, and personalizes new clients with more or less work."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from plfed.callbacks.progress import print_scores
from plfed.cli.configs import FILE_ARGUMENTS, run_of_checkpoint
from plfed.cli.settings import Parts, Settings
from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.export import export_adapters, export_models, write_predictions
from plfed.export.adapters import has_adapters
from plfed.export.manifest import MANIFEST
from plfed.export.trust import refuse_remote_code
from plfed.runs.csv_files import columns_of, csv_text
from plfed.trainer import FederatedTrainer
from plfed.utils.atomic import replace_file
from plfed.utils.checks import check_count

Amounts = Sequence[int | None] | int | None
_SCORES = "adaptation.csv"


def reopen(
    settings: Settings, parts: Parts, ckpt_path: str, moved: Mapping[str, Any], is_trusted: bool
) -> tuple[ClientModule, FederatedDataModule]:
    """Load the run into ``parts.trainer`` as its own config describes it. Returns the new clients' model and data."""
    home = run_of_checkpoint(ckpt_path, parts.trainer.run_dir)
    own = settings if home is None else Settings.read(home / "config.yaml")
    found = own.updated({"data": {"init_args": dict(moved)}}) if moved else own
    found.options.trainer = settings.options.trainer  # The run's devices may not be here.
    if not is_trusted and own is not settings and own.config["model"] != settings.config["model"]:
        refuse_remote_code(own.config["model"])
    trained = found.instantiate()
    try:
        parts.trainer.load(trained.model, trained.datamodule, parts.algorithm, ckpt_path)
    except FileNotFoundError as error:
        if "checkpoint" not in str(error):
            error.add_note("If the run's own data has moved, say where with `--trained_data.path` or `.root`.")
        raise
    if settings.config["data"] == own.config["data"]:
        return parts.model, trained.datamodule
    if _source(settings) in (_source(own), _source(found)):
        return parts.model, parts.datamodule
    old, new = own.arguments("data"), settings.arguments("data")
    # What named the run's own clients says nothing about other files.
    cleared = {"new_clients": 0, "test_path": None, "formats": None, "val_fraction": 0.0}
    cleared = {name: value for name, value in cleared.items() if name in new and new[name] == old.get(name)}
    return parts.model, settings.updated({"data": {"init_args": cleared}}).instantiate().datamodule


def _source(settings: Settings) -> list[Any]:
    return [settings.config["data"]["class_path"], *map(settings.arguments("data").get, FILE_ARGUMENTS)]


def adapt(
    trainer: FederatedTrainer,
    model: ClientModule,
    data: FederatedDataModule,
    samples: Amounts,
    epochs: Amounts,
    new_labels: bool | None,
    output: Path | None,
    inputs: Path | None,
    include_samples: bool,
    options: Mapping[str, Any],
    member: str | int | None,
) -> dict[str, float]:
    """Adapt with each amount of samples and epochs. Returns the last one's scores, and exports with ``options``."""
    amounts = list(product(_listed("samples", samples, 1), _listed("epochs", epochs, 0)))
    ours = [output / _SCORES, output / "models" / MANIFEST] if output else []
    if output is not None and any(output.glob("[!.]*")) and not any(map(Path.exists, ours)):
        raise FileExistsError(f"{output} holds other files. Choose a new folder as `--output`.")
    rows, client_rows, scores = [], [], {}
    for limit, work in amounts:
        scores = trainer.adapt(model, data, work, limit, new_labels, verbose=False, member=member)
        new, found = trainer.client_models(new=True), trainer.adapted_scores
        assert found is not None
        rows.append({"samples": limit, "epochs": work, **scores})
        client_rows += [
            {"samples": limit, "epochs": work, "client": client, "train_samples": size} | found.clients.get(client, {})
            for client, size in zip(new.simulation.ids, new.simulation.sizes, strict=True)
        ]
    count = len(client_rows) // len(rows)
    title = f"{count:,} new client{'s' * (count > 1)} of {type(trainer.algorithm).__name__}"
    if trainer.is_global_zero and (inputs is None or output is not None):
        _show(rows, title)
    if output is not None:
        named = export_models(trainer, output / "models", new=True, include_samples=include_samples, **options)
        if named and has_adapters(new):
            export_adapters(trainer, output / "adapters", new=True, **options)
        trainer.ranks.on_first(lambda: _write(output, rows, client_rows, title))
    if inputs is not None:
        write_predictions(trainer, None, inputs, output and output / "predictions.csv", new=True)
    if trainer.is_global_zero and output is not None:
        print(f"Wrote the scores and the models to {output}")
    return scores


def _listed(name: str, amounts: Amounts, minimum: int) -> list[int | None]:
    listed = list(amounts) if isinstance(amounts, Sequence) else [amounts]
    return [None if amount is None else check_count(name, amount, minimum) for amount in listed or [None]]


def _show(rows: list[dict[str, Any]], title: str) -> None:
    scores = {name: value for name, value in rows[0].items() if "/" in name}
    if not scores:
        print(f"Adapted {title}. They have no test data to be scored on.")
    elif len(rows) == 1:
        print_scores(scores, title)
    else:
        name = next(iter(scores))
        table = Table(title=f"{title}: {name}", title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("samples", "epochs", "pooled", "client mean", "std", "worst 10%"):
            table.add_column(heading, justify="right")
        for row in rows:
            values = (row.get(name + end, float("nan")) for end in ("", "_mean", "_std", "_worst10"))
            epochs = "default" if row["epochs"] is None else row["epochs"]
            table.add_row(str(row["samples"] or "all"), str(epochs), *(f"{value:.4f}" for value in values))
        Console(highlight=False, markup=False).print(table)


def _write(folder: Path, rows: list[dict[str, Any]], client_rows: list[dict[str, Any]], title: str) -> None:
    from plfed.study.run_figures import draw_adaptation

    folder.mkdir(parents=True, exist_ok=True)
    for name, own in ((_SCORES, rows), ("new_clients.csv", client_rows)):
        replace_file(folder / name, csv_text(own, columns_of(own)))
    draw_adaptation(rows, title, folder / "adaptation")
