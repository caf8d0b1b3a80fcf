"""Predictions as rows that a person reads, with the original label names, and as CSV."""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed.data import DataInfo
from plfed.data.inputs import NewInput, Request
from plfed.data.io.tables.sheet import listed
from plfed.data.readers import read_new_input
from plfed.data.splits import group_rows
from plfed.export.modules import known_info, output_format
from plfed.metrics.outputs import OutputFormat, Task
from plfed.runs.csv_files import columns_of, csv_text, read_csv
from plfed.scoring.client_models import ClientModels, check_clients
from plfed.trainer import FederatedTrainer
from plfed.utils.atomic import Staging, replace_file, write_synced
from plfed.utils.internals import tree_map_only

Row = dict[str, Any]
_MAX_PROBABILITIES = 100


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
        data, request = models.simulation.data, Request(inputs, client, models.ids, listed(keep), input_format or {})
        if (reader := data.describe_reader()) is None:
            request.refuse_columns()
            found = NewInput(*data.read_inputs(request.path))
        else:
            found = read_new_input(data.preprocessing() | {"reader": reader}, request, getattr(data, "tokenizer", None))
        rows = predicted_rows(found, request, models.predict, _describers(models))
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
    describer_of = _describers(models)
    for name, outputs in models.predict(datasets).items():
        form, described = describer_of(name).form, describer_of(name).rows(outputs)
        if _holds_arrays(described[0]) or info == DataInfo(()):  # Such targets are no cells, or cannot be told.
            rows += [{"client": name, "input": position, **row} for position, row in enumerate(described)]
            continue
        targets = read(datasets[name]).view(len(datasets[name]), -1).tolist()
        for position, (row, target) in enumerate(zip(described, targets, strict=True)):
            if len(target) > 1 and form and form.task != "regression" and any(key.startswith("p_") for key in row):
                truth = _labels_on(target, info.class_names)  # Several labels, or a one-hot row.
            else:
                truth = " ".join(f"{v:.9g}" if isinstance(v, float) else _label(v, info.class_names) for v in target)
            rows.append({"client": name, "input": position, "target": truth, **row})
    return rows


def _describers(models: ClientModels) -> Callable[[str], "Describer"]:
    members, owners = {name: own.simulation for name, own in models.members.items()}, models.simulation.member_names()
    found = {name: Describer(own.module, known_info(own), output_format(own)) for name, own in members.items()}
    return lambda client: found[owners.get(client, "")]


@dataclass
class Describer:
    """Turns a module's outputs into the columns that a person reads."""

    module: Any
    info: DataInfo
    form: OutputFormat | None

    def rows(self, outputs: Any) -> list[Row]:
        if getattr(self.module, "writes_text", False):
            return [{"prediction": text} for text in self.module.decode(outputs)]
        form, names = self.form, self.info.class_names
        values = outputs if form is None else form.pick(outputs)
        if not isinstance(values, Tensor) or (_is_array(values) and (form is None or form.task == "regression")):
            return [{"prediction": arrays} for arrays in _by_sample(values)]
        flat = values.reshape(len(values), -1)
        is_single = flat.shape[1] == 1
        task: Task = "regression" if self.info.num_classes is None else "binary" if is_single else "multiclass"
        form = replace(form or OutputFormat(task), position=0)
        if form.task == "regression":
            columns = ["prediction"] if is_single else [f"prediction_{index}" for index in range(flat.shape[1])]
            return [dict(zip(columns, map(_rounded, row), strict=True)) for row in flat.tolist()]
        chances = form.to_probabilities(values)
        if not values.is_floating_point():
            classes = values.long()
        elif is_single or (form.task == "multiclass" and values.ndim == 2):
            chances = chances.reshape(flat.shape)
            chances = torch.cat([1 - chances, chances], 1) if is_single else chances
            return [
                {"prediction": _label(best, names), "probability": _rounded(row[best]), **self._probabilities(row)}
                for best, row in zip(chances.argmax(1).tolist(), chances.tolist(), strict=True)
            ]
        elif values.ndim == 2:
            return [{"prediction": _labels_on(row, names), **self._probabilities(row)} for row in chances.tolist()]
        else:  # A class for each pixel or token.
            classes = chances.argmax(form.class_axis) if form.task == "multiclass" else (chances > 0.5).long()
        if _is_array(classes):
            return [{"prediction": array} for array in _by_sample(classes)]
        return [{"prediction": " ".join(_label(index, names) for index in row.flat)} for row in _by_sample(classes)]

    def _probabilities(self, row: list[float]) -> Row:
        shown = row if len(row) <= _MAX_PROBABILITIES else []
        return {f"p_{_label(index, self.info.class_names)}": _rounded(chance) for index, chance in enumerate(shown)}


def predicted_rows(
    found: NewInput, request: Request, predict: Callable[[dict], dict], describer_of: Callable[[str], Describer]
) -> list[Row]:
    """A row for each input, in order. ``predict`` takes each client's dataset to its outputs."""
    client = request.known[0] if request.client is None and len(request.known) == 1 else request.client
    if found.clients is None and client is None:
        hint = f"Give `--client`, or in a table the client column. The ids begin {list(request.known[:5])}"
        raise ValueError(f"{request.path} does not say whose model predicts. {hint}.")
    positions = {c: own.tolist() for c, own in group_rows(found.clients or [str(client)] * len(found.names)).items()}
    check_clients(list(positions), request.known, "; `--client` gives all rows to one")
    rows: list[Any] = [None] * len(found.names)
    for owner, outputs in predict({owner: Subset(found.dataset, own) for owner, own in positions.items()}).items():
        for position, row in zip(positions[owner], describer_of(owner).rows(outputs), strict=True):
            taken = {"client", "input", *row}
            kept = {f"input_{name}" if name in taken else name: cells[position] for name, cells in found.kept.items()}
            rows[position] = {"client": owner, "input": found.names[position], **kept, **row}
    return rows


def check_output(inputs: str | Path | None, output: str | Path | None) -> None:
    if inputs is not None and output is not None and Path(output).resolve() == Path(inputs).resolve():
        raise ValueError(f"The output would overwrite the input {inputs}. Choose another file.")


def _is_array(values: Tensor) -> bool:
    """Whether each sample's values extend along several axes, as a mask's do."""
    return sum(size > 1 for size in values.shape[1:]) > 1


def _by_sample(values: Any) -> list[Any]:
    """Each sample's array, or its arrays by name. A list has an item for each sample, as a detector's does."""
    if isinstance(values, list):
        return [_by_sample(tree_map_only(Tensor, lambda tensor: tensor[None], item))[0] for item in values]
    if isinstance(values, Tensor) and values.ndim:
        return list(values.numpy(force=True))
    named = values if isinstance(values, Mapping) else dict(enumerate(values)) if isinstance(values, tuple) else {}
    if not named or not all(isinstance(own, Tensor) for own in named.values()):
        raise TypeError("`predict_step` must return a tensor with a row an input, or a dict or tuple of such tensors.")
    return [dict(zip(map(str, named), own, strict=True)) for own in zip(*map(_by_sample, named.values()), strict=True)]


def _labels_on(row: list[float], names: Sequence[str] | None) -> str:
    """The labels that apply, where several may."""
    return "; ".join(_label(index, names) for index, chance in enumerate(row) if chance > 0.5)


def _label(index: int, names: Sequence[str] | None) -> str:
    return names[index] if names and 0 <= index < len(names) else str(index)


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")


def _holds_arrays(row: Row) -> bool:
    return isinstance(row.get("prediction"), np.ndarray | dict)


def write_rows(rows: list[Row], output: str | Path | None) -> None:
    """Write CSV to a file, to ``predictions.csv`` in a folder, or else to standard output.

    A prediction that is an array gets a file of its own in ``<name>_arrays/``, which its row names.
    """
    columns, has_arrays = columns_of(rows), any(map(_holds_arrays, rows))
    if output is None:
        if has_arrays:
            raise ValueError("The predictions are arrays, which are written as files. Give a CSV file as `--output`.")
        sys.stdout.write(csv_text(rows, columns).replace("\r\n", "\n"))  # The stream adds its own line ends.
        return
    path = Path(output, "predictions.csv") if Path(output).is_dir() else Path(output)
    if path.exists():
        with path.open("rb") as file:
            if file.read(13) not in (b"", b"client,input,"):
                raise FileExistsError(f"{path} exists and holds something other than predictions. Choose another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = path.with_name(f"{path.stem}_arrays")
    found = {f"{arrays.name}/{file.name}" for file in arrays.glob("*")}
    earlier = found & {row.get("prediction") for row in read_csv(path)} if found and path.exists() else set()
    if not earlier and not has_arrays:
        replace_file(path, csv_text(rows, columns))
        return
    if found - earlier:
        raise FileExistsError(f"{arrays} holds other files than predictions. Choose another `--output`.")
    with closing(Staging(path.parent, path.name)) as staging:
        (staging.path / arrays.name).mkdir()
        rows = [dict(row) for row in rows]  # The caller's keep their arrays.
        for number, row in enumerate(rows):
            if _holds_arrays(row):
                value, contents = row["prediction"], io.BytesIO()
                row["prediction"] = f"{arrays.name}/{number}.{'npz' if isinstance(value, dict) else 'npy'}"
                np.savez(contents, **value) if isinstance(value, dict) else np.save(contents, value)
                write_synced(staging.path / row["prediction"], contents.getvalue())
        write_synced(staging.path / path.name, csv_text(rows, columns).encode())
        staging.publish(earlier)
