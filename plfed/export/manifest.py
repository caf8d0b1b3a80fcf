"""The two JSON files of an export."""

import json
from pathlib import Path
from typing import Any

from plfed.data.io.files import existing
from plfed.data.io.text import read_text
from plfed.runs.migration import migrate_export

FORMAT_VERSION = 2
MANIFEST, PREPROCESSING, SHARED = "manifest.json", "preprocessing.json", "shared/global.safetensors"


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
    return migrate_export(manifest, _read(folder / PREPROCESSING))


def _read(file: Path, *keys: str) -> dict[str, Any]:
    try:
        contents = json.loads(read_text(file))
    except (ValueError, RecursionError):
        contents = None
    if not isinstance(contents, dict) or not contents.keys() >= set(keys):
        raise ValueError(f"{file} is damaged, or is not an export's. Copy the export again.")
    return contents


def of_clients(preprocessing: dict[str, Any], clients: Any) -> dict[str, Any]:
    """``preprocessing`` without the statistics and the file formats of any but these clients."""

    def only(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return holder | ({key: {c: own for c, own in holder[key].items() if c in clients}} if key in holder else {})

    if (reader := preprocessing["reader"]) is None or reader["kind"] != "table":
        return preprocessing
    reader = only(reader, "own_formats") | {"shown": only(reader["shown"], "files")}
    return only(preprocessing, "clients") | {"reader": reader}
