"""The two JSON files of an export, and the reading of each version of their format."""

import json
from pathlib import Path
from typing import Any

from plfed.data.io.files import existing
from plfed.data.io.text import read_text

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
    preprocessing = _read(folder / PREPROCESSING)
    return _from_version_1(manifest, preprocessing) if manifest["format_version"] == 1 else (manifest, preprocessing)


def _read(file: Path, *keys: str) -> dict[str, Any]:
    try:
        contents = json.loads(read_text(file))
    except (ValueError, RecursionError):
        contents = None
    if not isinstance(contents, dict) or not contents.keys() >= set(keys):
        raise ValueError(f"{file} is damaged, or is not an export's. Copy the export again.")
    return contents


def _from_version_1(manifest: dict[str, Any], preprocessing: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Version 1 does not describe the task or the reader. Both follow from the model's arguments and the rule."""
    arguments, names = manifest["model"].get("init_args") or {}, preprocessing.get("class_names")
    vocabulary, shape = preprocessing.get("vocabulary"), preprocessing.get("input_shape", [])
    info = {
        "input_shape": shape,
        "num_classes": arguments.get("num_classes") or (len(names) if names else None),
        "num_targets": arguments.get("num_targets") or len(preprocessing.get("target_mean", [0])),
        "vocab_size": arguments.get("vocab_size") or (len(vocabulary) if vocabulary else None),
        **{key: preprocessing.get(key) for key in ("class_names", "target_mean", "target_std")},
    }
    reader: dict[str, Any]
    if "columns" in preprocessing:
        reader = {"kind": "table"}
    elif vocabulary:
        tokenizer = preprocessing.get("tokenizer")
        reader = {"kind": "characters"} if tokenizer is None else {"kind": "words", "tokenizer": tokenizer}
    else:
        dtype = "uint8" if "normalize" in preprocessing else "int64" if info["vocab_size"] else "float32"
        reader = {"kind": "arrays", "shape": shape, "dtype": dtype}
    made = {"info": info, "from_config": "init_args" in manifest["model"], "seed": 0}
    return manifest | made | dict.fromkeys(("output", "base", "layers")), preprocessing | {"reader": reader}


def of_clients(preprocessing: dict[str, Any], clients: Any) -> dict[str, Any]:
    """``preprocessing`` without the statistics and the file formats of any but these clients."""

    def only(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return holder | ({key: {c: own for c, own in holder[key].items() if c in clients}} if key in holder else {})

    if (reader := preprocessing["reader"]) is None or reader["kind"] != "table":
        return preprocessing
    reader = only(reader, "own_formats") | {"shown": only(reader["shown"], "files")}
    return only(preprocessing, "clients") | {"reader": reader}
