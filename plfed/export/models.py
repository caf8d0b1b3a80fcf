"""Writes the clients' models as safetensors, with what is needed to use them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plfed import __version__
from plfed.client import defines
from plfed.export.manifest import FORMAT_VERSION, MANIFEST, PREPROCESSING, SHARED, of_clients
from plfed.export.modules import describe_module
from plfed.export.programs import Program
from plfed.trainer import FederatedTrainer
from plfed.training.module.hooks import TRANSFER_HOOKS
from plfed.utils.atomic import replace_file
from plfed.utils.file_names import file_names


def export_models(
    trainer: FederatedTrainer,
    folder: str | Path,
    clients: Sequence[str] | None = None,
    *,
    new: bool = False,
    compact: bool = False,
    programs: bool = False,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write ``<client>.safetensors`` under the model's own keys, and return each client's file.

    Beside them go ``shared/global.safetensors`` (the server's tensors and the frozen ones), ``preprocessing.json`` and
    ``manifest.json``, which names each client's file. :func:`load_export` needs nothing else to predict.

    Args:
        trainer: A trainer with a run, after ``fit`` or ``load``.
        folder: Where to write.
        clients: The clients to export. The default is all.
        new: Export the clients of the last ``adapt`` rather than the trained ones.
        compact: Leave out of a client's file the tensors that equal the shared ones. Its model is ``shared | own``.
        programs: Also write ``<client>.pt2``, a ``torch.export`` program that runs without the model's code.
        overwrite: Replace another export in the folder.
    """
    models = trainer.client_models(new=new)
    simulation = models.simulation
    folder, ranks = Path(folder), simulation.ranks
    chosen = list(dict.fromkeys(simulation.ids if clients is None else clients))
    models.indices(chosen)
    names, shared = file_names(simulation.ids), _checked(models.shared_state_dict())
    program = Program(simulation) if programs else None
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "plfed_version": __version__,
        "algorithm": type(trainer.algorithm).__name__,
        "round": simulation.round,
        "run": hashlib.sha256(json.dumps([trainer.history, new and simulation.data.fingerprint]).encode()).hexdigest(),
        **describe_module(trainer, simulation),
        "compact": compact,
        "shared": SHARED if shared else None,
        "clients": {client: f"{names[client]}.safetensors" for client in chosen},
        "programs": {client: f"{names[client]}.pt2" for client in chosen if programs},
    }
    ranks.on_first(lambda: _start(folder, manifest, overwrite))

    def write_own() -> None:
        for client, state in models.state_dicts(chosen):
            _checked(state)
            if program is not None:
                program.save(state, folder / manifest["programs"][client])
            own = {k: v for k, v in state.items() if not (compact and k in shared and torch.equal(v, shared[k]))}
            _save(own, folder / manifest["clients"][client], client=client)

    def finish() -> None:
        if shared:
            _save(shared, folder / SHARED)
        data = simulation.data
        own_code = data.collate_fn is not None or any(defines(data, hook) for hook in TRANSFER_HOOKS)
        preprocessing = data.preprocessing() | {"reader": None if own_code else data.describe_reader()}
        _write_json(folder / PREPROCESSING, of_clients(preprocessing, manifest["clients"]))
        _write_json(folder / MANIFEST, manifest)

    ranks.on_each(write_own)
    ranks.on_first(finish)
    return {client: folder / name for client, name in manifest["clients"].items()}


def _start(folder: Path, manifest: dict[str, Any], overwrite: bool) -> None:
    """Make room. Files of the same run's earlier export stay listed; those of another are never mixed in."""
    earlier = _read_manifest(folder)
    if earlier and all(earlier.get(key) == manifest[key] for key in ("run", "compact")) and not overwrite:
        manifest.update({key: earlier[key] | manifest[key] for key in ("clients", "programs")})
        return
    wanted = [MANIFEST, PREPROCESSING, SHARED, *manifest["clients"].values(), *manifest["programs"].values()]
    if not overwrite and (taken := [name for name in wanted if (folder / name).exists()]):
        raise FileExistsError(f"{folder / taken[0]} exists already. Choose another folder, or set `overwrite`.")
    if earlier:
        for name in (*earlier["clients"].values(), *earlier["programs"].values()):
            (folder / Path(name).name).unlink(missing_ok=True)
        for name in (SHARED, MANIFEST):
            (folder / name).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and {"run", "clients", "programs"} <= manifest.keys() else None


def _checked(state: dict[str, Any]) -> dict[str, Tensor]:
    if other := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(
            f"The model's `{other[0]}` is not a tensor, and safetensors holds only those. Make it a buffer."
        )
    return state


def _save(state: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.contiguous() for key, value in state.items()}
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt", **metadata}))


def _write_json(path: Path, contents: Any) -> None:
    replace_file(path, json.dumps(contents, indent=2, ensure_ascii=False) + "\n")
