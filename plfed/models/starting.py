"""Finds the files that a model's starting ``weights`` stand for."""

import json
from pathlib import Path
from typing import Any

from plfed.data.io.text import existing_file


def weight_files(path: str | Path) -> list[Path]:
    """The files to read, each on top of the one before.

    An export's folder stands for its shared tensors. A client's file in a compact export needs those too.
    """
    path = Path(path).expanduser()
    folder = path if path.is_dir() else path.parent
    manifest = _export_manifest(folder)
    shared = [folder / "shared/global.safetensors"] if manifest.get("shared") else []
    if not path.is_dir():
        completed = manifest.get("compact") and path.name in manifest["clients"].values()
        return [existing_file(file) for file in (*(shared if completed else ()), path)]
    if not manifest:
        raise ValueError(f"{path} is a folder, and no export. Give a file of weights, or what `plfed export` wrote.")
    if not shared:
        example = next(iter(manifest["clients"].values()), "CLIENT.safetensors")
        raise ValueError(f"The clients of the export {path} share nothing. Give one's file, such as {path / example}.")
    return [existing_file(shared[0])]


def _export_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) and isinstance(manifest.get("clients"), dict) else {}
