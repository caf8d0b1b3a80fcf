"""Predictions as rows that a person reads, with the original label names, and as CSV."""

import difflib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed.atomic import replace_file
from plfed.client import ClientModule
from plfed.data import DataInfo
from plfed.data.inputs import NewInput, Request
from plfed.data.partitions.allocation import group_rows
from plfed.runs.csv_files import columns_of, csv_text

Row = dict[str, Any]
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
    module: ClientModule,
    info: DataInfo,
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
    describe = _written if getattr(module, "writes_text", False) else described
    rows: list[Any] = [None] * len(found.names)
    for owner, outputs in predict({owner: Subset(found.dataset, own) for owner, own in positions.items()}).items():
        for position, row in zip(positions[owner], describe(outputs, module, info), strict=True):
            taken = {"client", "input", *row}
            kept = {f"input_{name}" if name in taken else name: cells[position] for name, cells in found.kept.items()}
            rows[position] = {"client": owner, "input": found.names[position], **kept, **row}
    return rows


def _written(outputs: Any, module: Any, info: DataInfo) -> Iterator[Row]:
    """The text that a language model wrote after each prompt."""
    return ({"prediction": text} for text in module.decode(outputs))


def described(outputs: Any, module: ClientModule, info: DataInfo) -> Iterator[Row]:
    """Each of the module's outputs as the columns that a person reads."""
    if not isinstance(outputs, Tensor) or not outputs.ndim:
        raise TypeError("`predict_step` must return one tensor with a row an input, to be written as CSV.")
    names = info.class_names
    if info.num_classes is None:
        for values in outputs.reshape(len(outputs), -1).tolist():
            yield {f"prediction{f'_{i}' * (len(values) > 1)}": _rounded(v) for i, v in enumerate(values)}
    elif not outputs.is_floating_point() or outputs.ndim > 2:
        classes = outputs.argmax(1) if outputs.is_floating_point() else outputs.long()
        for values in classes.reshape(len(outputs), -1).tolist():
            yield {"prediction": " ".join(label(value, names) for value in values)}
    else:
        logits = outputs.reshape(len(outputs), -1)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        labels = [label(index, names) for index in range(logits.shape[1])]
        shown = [f"p_{name}" for name in labels] if len(labels) <= _MAX_PROBABILITIES else []
        for best, chances in zip(logits.argmax(1).tolist(), logits.double().softmax(1).tolist(), strict=True):
            columns = dict(zip(shown, map(_rounded, chances), strict=False))
            yield {"prediction": labels[best], "probability": _rounded(chances[best]), **columns}


def label(index: int, names: Sequence[str] | None) -> str:
    return names[index] if names and 0 <= index < len(names) else str(index)


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")


def check_output(inputs: str | Path | None, output: str | Path | None) -> None:
    if inputs is not None and output is not None and Path(output).resolve() == Path(inputs).resolve():
        raise ValueError(f"The output would overwrite the input {inputs}. Choose another file.")


def write_rows(rows: list[Row], output: str | Path | None) -> None:
    """Write CSV to a file, to ``predictions.csv`` in a folder, or else to standard output."""
    text = csv_text(rows, columns_of(rows))
    if output is None:
        sys.stdout.write(text.replace("\r\n", "\n"))  # The stream adds the system's own line ends.
        return
    path = Path(output, "predictions.csv") if Path(output).is_dir() else Path(output)
    if path.exists():
        with path.open("rb") as file:
            if file.read(13) not in (b"", b"client,input,"):
                raise FileExistsError(f"{path} exists and holds something other than predictions. Choose another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text)
