"""``plfed adapt``: reopens a run on its own data, and personalizes new clients with more or less work."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from plfed.callbacks.reporting import FIGURES, print_scores, print_table
from plfed.cli.settings import Parts, Settings
from plfed.cli.stored import run_of_checkpoint
from plfed.export import export_adapters, export_models
from plfed.export.adapters import has_adapters
from plfed.export.predictions import Row
from plfed.export.trust import refuse_remote_code
from plfed.runs.csv_files import columns_of, csv_text
from plfed.utils.atomic import replace_file
from plfed.utils.checks import check_count

Amounts = Sequence[int | None] | int | None


def reopen(settings: Settings, parts: Parts, ckpt_path: str, moved: Mapping[str, Any], is_trusted: bool) -> Parts:
    """Load the run into ``parts.trainer`` as its own config describes it. Returns ``parts`` for the new clients."""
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
        return parts._replace(datamodule=trained.datamodule)
    if _source(settings) in (_source(own), _source(found)):
        return parts
    old, new = own.arguments("data"), settings.arguments("data")
    # What named the run's own clients says nothing about other files.
    cleared = {"new_clients": 0, "test_path": None, "formats": None, "val_fraction": 0.0}
    cleared = {name: value for name, value in cleared.items() if name in new and new[name] == old.get(name)}
    return parts._replace(datamodule=settings.updated({"data": {"init_args": cleared}}).instantiate().datamodule)


def _source(settings: Settings) -> list[Any]:
    return [settings.config["data"]["class_path"], *map(settings.arguments("data").get, ("root", "path", "test_path"))]


class Adaptation:
    """The new clients' scores with each amount of samples and epochs. The last gives ``scores`` and the models."""

    def __init__(self, parts: Parts, samples: Amounts, epochs: Amounts, **options: Any) -> None:
        model, data, _, trainer = parts
        self._trainer, self._rows, self._client_rows = trainer, list[Row](), list[Row]()
        for limit, work in product(_listed("samples", samples, 1), _listed("epochs", epochs, 0)):
            self.scores = trainer.adapt(model, data, work, limit, verbose=False, **options)
            new, found = trainer.client_models(new=True).simulation, trainer.adapted_scores
            assert found is not None
            self._rows.append({"samples": limit, "epochs": work, **self.scores})
            for client, size in zip(new.ids, new.sizes, strict=True):
                row = {"samples": limit, "epochs": work, "client": client, "train_samples": size}
                self._client_rows.append(row | found.clients.get(client, {}))
        self._title = f"{len(new.ids):,} new client{'s' * (len(new.ids) > 1)} of {type(trainer.algorithm).__name__}"

    def show(self) -> None:
        scores = {name: value for name, value in self._rows[0].items() if "/" in name}
        if not scores:
            print(f"Adapted {self._title}. They have no test data to be scored on.")
        elif len(self._rows) == 1:
            print_scores(scores, self._title)
        else:
            name, rows = next(iter(scores)), []
            for row in self._rows:
                values = (f"{row.get(name + end, float('nan')):.4f}" for end in FIGURES.values())
                epochs = "default" if row["epochs"] is None else row["epochs"]
                rows.append([str(row["samples"] or "all"), str(epochs), *values])
            print_table(f"{self._title}: {name}", ["samples", "epochs", *FIGURES], rows)

    def write(self, folder: Path, include_samples: bool, **options: Any) -> None:
        """Export the models with ``options``, and write the scores beside them."""
        named = export_models(self._trainer, folder / "models", new=True, include_samples=include_samples, **options)
        if named and has_adapters(self._trainer.client_models(new=True)):
            export_adapters(self._trainer, folder / "adapters", new=True, **options)
        self._trainer.ranks.on_first(lambda: self._write_scores(folder))

    def _write_scores(self, folder: Path) -> None:
        from plfed.study.run_figures import draw_adaptation

        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in (("adaptation.csv", self._rows), ("new_clients.csv", self._client_rows)):
            replace_file(folder / name, csv_text(rows, columns_of(rows)))
        draw_adaptation(self._rows, self._title, folder / "adaptation")


def _listed(name: str, amounts: Amounts, minimum: int) -> list[int | None]:
    listed = list(amounts) if isinstance(amounts, Sequence) else [amounts]
    return [None if amount is None else check_count(name, amount, minimum) for amount in listed or [None]]
