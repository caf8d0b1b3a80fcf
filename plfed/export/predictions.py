"""Writes the predictions of a run that is open."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plfed.data import DataInfo
from plfed.data.inputs import NewInput, Request
from plfed.data.io.tables.sheet import listed
from plfed.data.readers import read_new_input
from plfed.export.modules import known_info, output_format
from plfed.export.rows import (
    Describer,
    Row,
    check_output,
    describer,
    holds_arrays,
    label,
    labels_on,
    predicted_rows,
    write_rows,
)
from plfed.scoring.client_models import ClientModels
from plfed.trainer import FederatedTrainer


def write_predictions(
    trainer: FederatedTrainer,
    client: str | None = None,
    inputs: str | Path | None = None,
    output: str | Path | None = None,
    *,
    new: bool = False,
    keep: Sequence[str] = (),
    input_format: Mapping[str, Any] | None = None,
) -> None:
    """Write a row for each input: the client, the input's name, the prediction and each class's probability.

    Args:
        trainer: A trainer with a run, after ``fit`` or ``load``.
        client: The client whose model predicts. Without one, each row of a table goes to the client that it names, and
            test data to the client that holds it.
        inputs: A file or folder of raw input, in the form of the training data. The default is the test data.
        output: The CSV file. The default is standard output.
        new: Use the clients of the last ``adapt``, even where a trained client has the same id.
        keep: Columns of a table of input to carry into the output, such as an id.
        input_format: How the input is written, where that differs from the training files.
    """
    check_output(inputs, output)
    models = trainer.client_models(client, new)
    models.indices([] if client is None else [client])
    if inputs is not None:
        rows = _on_inputs(models, Request(inputs, client, models.ids, listed(keep), input_format or {}))
    elif keep or input_format:
        raise ValueError("`keep` and `input_format` are for a file of input. Give one, or leave them out.")
    else:
        rows = _on_test_data(models, client)
    trainer.ranks.on_first(lambda: write_rows(rows, output))


def _on_test_data(models: ClientModels, client: str | None) -> list[Row]:
    simulation = models.simulation
    datasets = {name: data for name, data in simulation.clients.test.items() if client in (None, name) and len(data)}
    if getattr(simulation.model.module, "writes_text", False):
        raise ValueError("A language model predicts by continuing prompts. Give a file of them as input, one a line.")
    if not datasets:
        raise ValueError("There is no test data to predict on. Give a file of input.")
    rows, read, info = [], simulation.data.target_reader(), known_info(simulation)
    forms, owners = _forms(models), simulation.member_names()
    for name, outputs in models.predict(datasets).items():
        form, describe = forms[owners.get(name, "")]
        described = list(describe(outputs))
        if holds_arrays(described[0]) or info == DataInfo(()):  # Such targets are no cells, or cannot be told.
            rows += [{"client": name, "input": position, **row} for position, row in enumerate(described)]
            continue
        targets = read(datasets[name]).view(len(datasets[name]), -1).tolist()
        for position, (row, target) in enumerate(zip(described, targets, strict=True)):
            if len(target) > 1 and form and form.task != "regression" and any(key.startswith("p_") for key in row):
                truth = labels_on(target, info.class_names)  # Several labels, or a one-hot row.
            else:
                truth = " ".join(f"{v:.9g}" if isinstance(v, float) else label(v, info.class_names) for v in target)
            rows.append({"client": name, "input": position, "target": truth, **row})
    return rows


def _on_inputs(models: ClientModels, request: Request) -> list[Row]:
    simulation, data = models.simulation, models.simulation.data
    if (reader := data.describe_reader()) is None:
        request.refuse_columns()
        found = NewInput(*data.read_inputs(request.path))
    else:
        found = read_new_input(data.preprocessing() | {"reader": reader}, request, getattr(data, "tokenizer", None))
    forms, owners = _forms(models), simulation.member_names()
    return predicted_rows(found, request, models.predict, lambda client: forms[owners.get(client, "")][1])


def _forms(models: ClientModels) -> dict[str, tuple[Any, Describer]]:
    """What each member's outputs hold, and how they become columns."""
    found = {name: (own.simulation, output_format(own.simulation)) for name, own in models.members.items()}
    return {name: (form, describer(own.module, known_info(own), form)) for name, (own, form) in found.items()}
