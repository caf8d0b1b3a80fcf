"""Turns raw input into a model's input from a description alone, as an export holds it."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from plfed.data.inputs import NewInput, Request, check_pixel_range, read_inputs
from plfed.data.io.tables.files import SUFFIXES
from plfed.data.sources.arrays import add_one
from plfed.data.sources.table_encoder import read_new_rows, read_table_input
from plfed.data.sources.texts import as_ids, last_windows
from plfed.data.transforms import Normalize
from plfed.data.words import Tokenizer, encode_words, read_lines


def read_new_input(preprocessing: Mapping[str, Any], request: Request, tokenizer: Any = None) -> NewInput:
    """Read ``request`` as ``preprocessing["reader"]`` describes. ``tokenizer`` stands in for the one that it names."""
    reader = preprocessing["reader"]
    if reader["kind"] == "table":
        return read_table_input(dict(preprocessing), reader, request)
    if reader["kind"] == "arrays":
        request.refuse_columns()
        like = torch.empty(reader["shape"], dtype=getattr(torch, reader["dtype"]))
        white = preprocessing.get("normalize", {}).get("scale", 255)
        pixel_range = request.options.get("pixel_range", reader.get("pixel_range"))
        return NewInput(*read_inputs(request.path, like, white, check_pixel_range(pixel_range)))
    found = _read_texts(reader, request)
    if reader["kind"] == "texts":
        return found._replace(dataset=list(zip(found.dataset)))
    if reader["kind"] == "characters":
        return found._replace(dataset=TensorDataset(last_windows(found.dataset, *preprocessing["input_shape"])))
    inputs = encode_words(found.dataset, dict(preprocessing), tokenizer or _tokenizer(reader["tokenizer"]))
    return found._replace(dataset=TensorDataset(inputs))


def transform_of(preprocessing: Mapping[str, Any]) -> Callable[[Tensor], Tensor] | None:
    """What is done to each batch of inputs, if it is one of plfed's own."""
    if steps := preprocessing.get("normalize"):
        return Normalize(steps["mean"], steps["std"], steps["scale"])
    if (preprocessing.get("reader") or {}).get("kind") == "characters":
        return as_ids
    if (name := preprocessing.get("transform")) not in (None, add_one.__name__):
        advice = "Predict with the run instead, or give prepared inputs to `load_export(...).outputs`."
        raise ValueError(f"The training data went through the function {name}, which an export cannot hold. {advice}")
    return None if name is None else add_one


def _read_texts(reader: Mapping[str, Any], request: Request) -> NewInput:
    """A list of texts, or of pairs: the lines of a file, or the cells of the columns that were trained on."""
    columns = reader.get("text_columns", [])
    path = Path(request.path).expanduser()
    if len(columns) < 2 and not (columns and (path.is_dir() or path.suffix.lower() in (*SUFFIXES, ".jsonl"))):
        request.refuse_columns()
        return NewInput(*read_lines(path))
    found = read_new_rows(columns, reader, request)
    cells = [[text for sheet, _ in found.dataset for text in sheet.column(name).texts()] for name in columns]
    return found._replace(dataset=cells[0] if len(cells) == 1 else list(zip(*cells, strict=True)))


def _tokenizer(name: str) -> Tokenizer | str:
    """The tokenizer that a description names. Nothing of the standard library but a method of ``str`` is one."""
    if name == "basic_english":
        return name
    if name.startswith("str."):
        return getattr(str, name.removeprefix("str."))
    try:
        if name.partition(".")[0] in sys.stdlib_module_names:
            raise ImportError("it is no tokenizer")
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        advice = "Put its module in the working folder, or pass it to `load_export` as `tokenizer`."
        raise ImportError(f"The tokenizer {name} cannot be imported here ({error}). {advice}") from None
