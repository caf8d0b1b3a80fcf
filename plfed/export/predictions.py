"""Writes predictions as CSV, with the original label names."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed.atomic import replace_file
from plfed.data import FederatedDataModule, Table
from plfed.data.io.tables.sheet import column_key
from plfed.data.io.tables.targets import read_owners
from plfed.data.labels import TargetReader
from plfed.engine.evaluation.client_models import ClientModels
from plfed.runs.csv_files import columns_of, csv_text
from plfed.trainer import FederatedTrainer

_MAX_PROBABILITIES = 100


def write_predictions(
    trainer: FederatedTrainer,
    client: str | None = None,
    inputs: str | Path | None = None,
    output: str | Path | None = None,
    *,
    new: bool = False,
) -> None:
    """Write a row for each input: the client, the input's name, the prediction and each class's probability.

    Args:
        trainer: A trainer with a run, after ``fit`` or ``load``.
        client: The client whose model predicts. Without one, each row of a table goes to the client that it names, and
            test data to the client that holds it.
        inputs: A file or folder of raw input, in the form of the training data. The default is the test data.
        output: The CSV file. The default is standard output.
        new: Use the clients of the last ``adapt``, even where a trained client has the same id.
    """
    if inputs is not None and output is not None and Path(output).resolve() == Path(inputs).resolve():
        raise ValueError(f"The output would overwrite the input {inputs}. Choose another file.")
    models = trainer.client_models(client, new)
    rows = _on_test_data(models, client) if inputs is None else _on_inputs(models, client, inputs)
    text = csv_text(rows, columns_of(rows))
    trainer.ranks.on_first(lambda: sys.stdout.write(text) if output is None else _write(Path(output), text))


def _write(path: Path, text: str) -> None:
    if path.is_dir():
        path /= "predictions.csv"
    if path.exists():
        with path.open("rb") as file:
            if file.read(13) not in (b"", b"client,input,"):
                raise FileExistsError(f"{path} exists and holds something other than predictions. Choose another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text)


def _on_test_data(models: ClientModels, client: str | None) -> list[dict[str, Any]]:
    simulation = models.simulation
    models.indices([] if client is None else [client])
    datasets = {name: data for name, data in simulation.clients.test.items() if client in (None, name) and len(data)}
    if not datasets:
        raise ValueError("There is no test data to predict on. Give a file of input.")
    rows, read, data = [], TargetReader(simulation.data.collate_fn), simulation.data
    for name, outputs in models.predict(datasets).items():
        targets = read(datasets[name]).view(len(datasets[name]), -1).tolist()
        for position, (row, target) in enumerate(zip(_described(outputs, data), targets, strict=True)):
            label = " ".join(f"{v:.9g}" if isinstance(v, float) else _label(v, data.info.class_names) for v in target)
            rows.append({"client": name, "input": position, "target": label, **row})
    return rows


def _on_inputs(models: ClientModels, client: str | None, path: str | Path) -> list[Any]:
    data = models.simulation.data
    if client is None and len(models.ids) == 1:
        client = models.ids[0]
    dataset, names = data.read_inputs(path)
    owners = [client] * len(names) if client is not None else _named_clients(data, path)
    positions: dict[str, list[int]] = {}
    for position, owner in enumerate(owners):
        positions.setdefault(owner, []).append(position)
    rows: list[Any] = [None] * len(names)
    datasets = {owner: Subset(dataset, own) for owner, own in positions.items()}
    for owner, outputs in models.predict(datasets).items():
        for position, row in zip(positions[owner], _described(outputs, data), strict=True):
            rows[position] = {"client": owner, "input": names[position], **row}
    return rows


def _named_clients(data: FederatedDataModule, path: str | Path) -> list[str]:
    """The client that each row of a table names."""
    hint = f"Say whose model predicts, with `--client`. The ids begin {list(data.clients.train)[:5]}."
    if not isinstance(data, Table) or data.client_column is None:
        raise ValueError(hint)
    features = [column["name"] for column in data.preprocessing()["columns"]]
    try:
        sheet = data.reopen(path, [data.client_column, *features]).sheet
    except ValueError as error:
        raise ValueError(f"{path} has no column {data.client_column!r}. {hint}") from error
    return read_owners(sheet, sheet.columns[column_key(data.client_column)])


def _described(outputs: Any, data: FederatedDataModule) -> Iterator[dict[str, Any]]:
    """Each output as the columns that a person reads."""
    if not isinstance(outputs, Tensor) or not outputs.ndim:
        raise TypeError("`predict_step` must return one tensor with a row an input, to be written as CSV.")
    names = data.info.class_names
    if data.info.num_classes is None:
        for values in outputs.reshape(len(outputs), -1).tolist():
            yield {f"prediction{f'_{i}' * (len(values) > 1)}": _rounded(v) for i, v in enumerate(values)}
    elif not outputs.is_floating_point() or outputs.ndim > 2:
        classes = outputs.argmax(1) if outputs.is_floating_point() else outputs.long()
        for values in classes.reshape(len(outputs), -1).tolist():
            yield {"prediction": " ".join(_label(value, names) for value in values)}
    else:
        logits = outputs.reshape(len(outputs), -1)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        labels = [_label(index, names) for index in range(logits.shape[1])]
        shown = [f"p_{label}" for label in labels] if len(labels) <= _MAX_PROBABILITIES else []
        for best, chances in zip(logits.argmax(1).tolist(), logits.double().softmax(1).tolist(), strict=True):
            columns = dict(zip(shown, map(_rounded, chances), strict=False))
            yield {"prediction": labels[best], "probability": _rounded(chances[best]), **columns}


def _label(index: int, names: Sequence[str] | None) -> str:
    return names[index] if names and 0 <= index < len(names) else str(index)


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")
