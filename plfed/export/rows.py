"""Predictions as rows that a person reads, with the original label names, and as CSV."""

import difflib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed.data import DataInfo
from plfed.data.inputs import NewInput, Request
from plfed.data.splits import group_rows
from plfed.metrics.outputs import OutputFormat
from plfed.runs.csv_files import columns_of, csv_text, read_csv
from plfed.utils.atomic import Staging, replace_file, write_synced
from plfed.utils.internals import tree_map_only

Row = dict[str, Any]
Describer = Callable[[Any], Iterator[Row]]
_MAX_PROBABILITIES = 100


def check_clients(clients: Sequence[str], known: Sequence[str]) -> None:
    """Refuse a client that there is no model for."""
    if unknown := sorted(set(clients) - set(known), key=str):
        close = difflib.get_close_matches(str(unknown[0]), known, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]!r}?" if close else f"The ids are text, and begin {list(known[:5])}."
        raise KeyError(
            f"There is no client {unknown[0]!r}. {hint} A new client needs `adapt`; `--client` gives all rows to one."
        )


def predicted_rows(
    found: NewInput,
    request: Request,
    predict: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    describer_of: Callable[[str], Describer],
) -> list[Row]:
    """A row for each input, in order. ``predict`` takes each client's dataset to its outputs."""
    client = request.known[0] if request.client is None and len(request.known) == 1 else request.client
    if found.clients is None and client is None:
        raise ValueError(
            f"{request.path} does not say whose model predicts. Give `--client`, or in a table the client column. The "
            f"ids begin {list(request.known[:5])}."
        )
    positions = {c: own.tolist() for c, own in group_rows(found.clients or [str(client)] * len(found.names)).items()}
    check_clients(list(positions), request.known)
    rows: list[Any] = [None] * len(found.names)
    for owner, outputs in predict({owner: Subset(found.dataset, own) for owner, own in positions.items()}).items():
        for position, row in zip(positions[owner], describer_of(owner)(outputs), strict=True):
            taken = {"client", "input", *row}
            kept = {f"input_{name}" if name in taken else name: cells[position] for name, cells in found.kept.items()}
            rows[position] = {"client": owner, "input": found.names[position], **kept, **row}
    return rows


def describer(module: Any, info: DataInfo, form: OutputFormat | None) -> Describer:
    """How to turn the module's outputs into the columns that a person reads."""
    if getattr(module, "writes_text", False):
        return lambda outputs: ({"prediction": text} for text in module.decode(outputs))
    return partial(_described, info, form)


def _described(info: DataInfo, form: OutputFormat | None, outputs: Any) -> Iterator[Row]:
    values, names = outputs if form is None else form.pick(outputs), info.class_names
    if not isinstance(values, Tensor) or (form is None and _is_array(values)):
        yield from ({"prediction": arrays} for arrays in _by_sample(values))
        return
    flat = values.reshape(len(values), -1)
    if form is None:
        form = OutputFormat(
            "regression" if info.num_classes is None else "binary" if flat.shape[1] == 1 else "multiclass"
        )
    form = replace(form, position=0)
    if form.task == "regression" and _is_array(values):
        yield from ({"prediction": array} for array in _by_sample(values))
        return
    if form.task == "regression":
        for numbers in flat.tolist():
            yield {f"prediction{f'_{i}' * (len(numbers) > 1)}": _rounded(v) for i, v in enumerate(numbers)}
        return
    chances = form.to_probabilities(values)
    if not values.is_floating_point():
        classes = values.long()
    elif flat.shape[1] == 1 or (form.task == "multiclass" and values.ndim == 2):
        chances = chances.reshape(flat.shape)
        yield from _one_class(torch.cat([1 - chances, chances], 1) if flat.shape[1] == 1 else chances, names)
        return
    elif values.ndim == 2:
        for row in chances.tolist():
            yield {"prediction": labels_on(row, names), **_probabilities(row, names)}
        return
    else:  # A class for each pixel or token.
        classes = chances.argmax(form.class_axis) if form.task == "multiclass" else (chances > 0.5).long()
    for row in _by_sample(classes):
        yield {"prediction": row if _is_array(classes) else " ".join(label(index, names) for index in row.flat)}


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


def _one_class(chances: Tensor, names: Sequence[str] | None) -> Iterator[Row]:
    for best, row in zip(chances.argmax(1).tolist(), chances.tolist(), strict=True):
        yield {"prediction": label(best, names), "probability": _rounded(row[best]), **_probabilities(row, names)}


def _probabilities(row: list[float], names: Sequence[str] | None) -> Row:
    shown = row if len(row) <= _MAX_PROBABILITIES else []
    return {f"p_{label(index, names)}": _rounded(chance) for index, chance in enumerate(shown)}


def labels_on(row: list[float], names: Sequence[str] | None) -> str:
    """The labels that apply, where several may."""
    return "; ".join(label(index, names) for index, chance in enumerate(row) if chance > 0.5)


def label(index: int, names: Sequence[str] | None) -> str:
    return names[index] if names and 0 <= index < len(names) else str(index)


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")


def check_output(inputs: str | Path | None, output: str | Path | None) -> None:
    if inputs is not None and output is not None and Path(output).resolve() == Path(inputs).resolve():
        raise ValueError(f"The output would overwrite the input {inputs}. Choose another file.")


def holds_arrays(row: Row) -> bool:
    return isinstance(row.get("prediction"), np.ndarray | dict)


def write_rows(rows: list[Row], output: str | Path | None) -> None:
    """Write CSV to a file, to ``predictions.csv`` in a folder, or else to standard output.

    A prediction that is an array gets a file of its own in ``<name>_arrays/``, which its row names.
    """
    if output is None:
        if any(map(holds_arrays, rows)):
            raise ValueError("The predictions are arrays, which are written as files. Give a CSV file as `--output`.")
        sys.stdout.write(csv_text(rows, columns_of(rows)).replace("\r\n", "\n"))  # The stream adds its own line ends.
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
    if not earlier and not any(map(holds_arrays, rows)):
        replace_file(path, csv_text(rows, columns_of(rows)))
        return
    if found - earlier:
        raise FileExistsError(f"{arrays} holds other files than predictions. Choose another `--output`.")
    with closing(Staging(path.parent, path.name)) as staging:
        (staging.path / arrays.name).mkdir()
        rows = [_stored(row, staging.path, f"{arrays.name}/{number}") for number, row in enumerate(rows)]
        write_synced(staging.path / path.name, csv_text(rows, columns_of(rows)).encode())
        staging.publish(earlier)


def _stored(row: Row, folder: Path, stem: str) -> Row:
    if not holds_arrays(row):
        return row
    value, contents = row["prediction"], io.BytesIO()
    name = stem + (".npz" if isinstance(value, dict) else ".npy")
    np.savez(contents, **value) if isinstance(value, dict) else np.save(contents, value)
    write_synced(folder / name, contents.getvalue())
    return row | {"prediction": name}
