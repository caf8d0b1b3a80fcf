"""The two JSON files of an export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plfed.data.io.files import existing
from plfed.data.io.text import read_text
from plfed.runs.migration import migrate_export

FORMAT_VERSION = 2
MANIFEST, PREPROCESSING, SHARED = "manifest.json", "preprocessing.json", "shared/global.safetensors"
ADAPTERS = "adapters.json"
_FACTS = {
    "columns": "the columns' names, scales and categories",
    "own_columns": "each exported client's own columns, scales and categories",
    "clients": "each exported client's own scales",
    "normalize": "the inputs' scale",
    "vocabulary": "the vocabulary",
    "class_names": "the classes' names",
    "target_mean": "the targets' scale",
    "counts": "the number of samples in each class",
}


def read_export(folder: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the preprocessing of the export in ``folder``, both as the current version has them."""
    folder = existing(folder)
    if not (folder / MANIFEST).is_file():
        inner = next(folder.glob(f"*/{PREPROCESSING}"), None)
        hint = f"Did you mean {inner.parent}?" if inner else "Give a folder that `plfed export` wrote."
        raise FileNotFoundError(f"{folder} is no export: it has no {MANIFEST}. {hint}")
    manifest = _read(folder / MANIFEST, "format_version", "clients", "model", "shared", "round")
    if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{folder} has format version {manifest['format_version']}, and this plfed reads up to {FORMAT_VERSION}. "
            "Upgrade plfed."
        )
    if manifest.get("format", "safetensors") != "safetensors":
        raise ValueError(f"{folder} holds {manifest['format']} files, for other programs. Export without `format`.")
    return migrate_export(manifest, _read(folder / PREPROCESSING))


def _read(file: Path, *keys: str) -> dict[str, Any]:
    try:
        contents = json.loads(read_text(file))
    except (ValueError, RecursionError):
        contents = None
    if not isinstance(contents, dict) or not contents.keys() >= set(keys):
        raise ValueError(f"{file} is damaged, or is not an export's. Copy the export again.")
    return contents


def for_prediction(preprocessing: dict[str, Any], clients: Sequence[str]) -> dict[str, Any]:
    """``preprocessing`` without what prediction does not need: other clients' parts, and a column's extreme cells."""

    def only(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return holder | ({key: {c: holder[key][c] for c in clients if c in holder[key]}} if key in holder else {})

    def scale(item: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in item.items() if key not in ("min", "max") or item.get("clip")}

    kept = dict(preprocessing)
    if (reader := kept["reader"]) is None or "own_columns" in kept:
        kept.pop("input_shape", None)  # It may be the first sample's own.
    if reader is not None and reader["kind"] == "table":
        kept["reader"] = only(reader, "own_formats") | {"shown": only(reader["shown"], "files")}
    if "columns" in kept:
        kept = only(kept, "clients") | {"columns": list(map(scale, kept["columns"]))}
        for client, own in kept.get("clients", {}).items():
            kept["clients"][client] = {name: scale(item) for name, item in own.items()}
    if "own_columns" in kept:
        kept["own_columns"] = {c: list(map(scale, kept["own_columns"][c])) for c in clients}
    return kept


def facts_in(manifest: dict[str, Any], preprocessing: dict[str, Any]) -> list[str]:
    """In words, what the two files say of the data."""
    found = manifest["info"] | (manifest["info"]["targets"] or {}) | preprocessing
    return [words for key, words in _FACTS.items() if found.get(key)]
