"""Reads a CSV, TSV, JSON Lines, Parquet or xlsx file into cells."""

import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.tables.delimited import read_delimited
from plfed.data.io.tables.folders import check_distinct, is_loose
from plfed.data.io.tables.formats import TableFile, refuse
from plfed.data.io.tables.header import NoSuchTable, Wanted
from plfed.data.io.tables.rows import MAX_CELLS, check_cells
from plfed.data.io.tables.sheet import Column, Sheet, as_cell, as_text, change, matches
from plfed.data.io.tables.workbooks import read_workbook
from plfed.data.io.text import existing_file, read_text

_ID_TYPES = r"u?int|(large_)?string|dictionary<values=string"


def read_sheets(files: list[TableFile], wanted: Wanted, in_folder: bool) -> list[Sheet]:
    """Read each file. In a folder, a ``.txt`` or ``.data`` file may be no table at all."""
    sheets = []
    for file in files:
        try:
            sheets.append(read_sheet(file, wanted))
        except NoSuchTable as error:
            if not (in_folder and is_loose(file.path)):
                raise
            refuse(wanted.rules, f"{error} If it is no client's table, move it out of the folder.")
    check_distinct([sheet.files[0] for sheet in sheets])
    return sheets


def read_sheet(file: TableFile, wanted: Wanted) -> Sheet:
    """Read one file. Its first bytes tell the format, whatever its name."""
    with existing_file(file.path).open("rb") as stream:
        start = stream.read(4)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{file.path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if file.path.suffix.lower() == ".jsonl":
        return _read_json_lines(file, wanted)
    return {b"PAR1": _read_parquet, b"PK\3\4": read_workbook}.get(start, read_delimited)(file, wanted)


def _read_json_lines(file: TableFile, wanted: Wanted) -> Sheet:
    records = {}
    for number, line in enumerate(read_text(file.path).split("\n"), 1):
        try:
            records.update({number: {**json.loads(line)}} if line.strip() else {})
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{file.path}, row {number} is no JSON object. Give one on each line.") from None
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    columns = {
        key: Column.of_values(names[at], [as_cell(record.get(names[at])) for record in records.values()])
        for key, at in wanted.select(file, names).items()
    }
    file.layout.append("JSON Lines")
    return Sheet.of(file, columns, np.array(list(records)))


def _read_parquet(file: TableFile, wanted: Wanted) -> Sheet:
    import pyarrow.parquet as pq

    try:
        stored = pq.ParquetFile(file.path)
        names, length = stored.schema_arrow.names, stored.metadata.num_rows
        kinds, selected = stored.schema_arrow.types, wanted.select(file, names)
        ids = [re.match(_ID_TYPES, str(kind)) and length * len(names) <= MAX_CELLS for kind in kinds]
        selected = {key: at for key, at in selected.items() if ids[at] or not wanted.ignores(key)}
        check_cells(file, length * len(selected))
        if not length:
            raise ValueError(f"{file.path} has no rows. Add rows, or remove the file.")
        columns = {key: arrow_column(file, names[at], stored.read([names[at]])[0]) for key, at in selected.items()}
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file.path} is not a readable Parquet file ({error}). Copy or save it again.") from None
    file.layout.append("Parquet")
    return Sheet.of(file, columns, np.arange(1, length + 1))


def arrow_column(file: TableFile, name: str, values: pa.ChunkedArray) -> Column:
    """The cells of an Arrow column."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        raise ValueError(f"{file.path}: column {name!r} holds {kind}, not single values. Leave it out.")
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Column.of_texts(name, values.fill_null(""))
    if pa.types.is_float16(kind):
        values = values.cast(pa.float32())
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct, codes = encoded.dictionary, encoded.indices.to_numpy()
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        numbers = distinct.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        cells = pc.if_else(np.isnan(numbers), "", distinct.cast(pa.large_string()))
        return Column(name, change(cells, matches(cells, "e"), lambda text: as_text(float(text))), codes, numbers)
    if pa.types.is_timestamp(kind) and kind.tz is None:
        return Column(
            name, pc.replace_substring_regex(distinct.cast(pa.large_string()), r"\.0+$", "").fill_null(""), codes
        )
    convert = float if pa.types.is_decimal(kind) else str
    column = Column.of_values(name, ["" if cell is None else convert(cell) for cell in distinct.to_pylist()])
    return replace(column, codes=column.codes[codes])
