"""Writes the clients' models, with what is needed to use them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import safetensors.torch
import torch
from torch import Tensor

from plfed.client import defines
from plfed.export.checkpoints import LightningCheckpoint
from plfed.export.manifest import FORMAT_VERSION, MANIFEST, PREPROCESSING, SHARED, facts_in, for_prediction
from plfed.export.modules import describe_module
from plfed.export.programs import Program
from plfed.export.writing import Writer, write_json
from plfed.trainer import FederatedTrainer
from plfed.training.module.stand_in import TRANSFER_HOOKS
from plfed.utils.atomic import write_synced
from plfed.utils.checks import check_choice
from plfed.utils.file_names import file_names

Format = Literal["safetensors", "ckpt", "onnx"]


def export_models(
    trainer: FederatedTrainer,
    folder: str | Path,
    clients: Sequence[str] | None = None,
    *,
    new: bool = False,
    compact: bool = False,
    programs: bool = False,
    overwrite: bool = False,
    format: Format = "safetensors",
    include_samples: bool = False,
) -> dict[str, Path]:
    """Write ``<client>.safetensors`` under the model's own keys, and return each client's file.

    Beside them go ``shared/global.safetensors`` (the server's tensors and the frozen ones), ``preprocessing.json`` and
    ``manifest.json``, which names each client's file. :func:`load_export` needs nothing else to predict. If writing
    fails, the folder is left as it was.

    Args:
        trainer: A trainer with a run, after ``fit`` or ``load``.
        folder: Where to write.
        clients: The clients to export. The default is all; under ``ClientPrivacy``, the shared tensors alone.
        new: Export the clients of the last ``adapt`` rather than the trained ones.
        compact: Leave out of a client's file the tensors that equal the shared ones. Its model is ``shared | own``.
        programs: Also write ``<client>.pt2``, a ``torch.export`` program that runs without the model's code.
        overwrite: Replace another export in the folder.
        format: ``ckpt`` writes ``<client>.ckpt`` for ``load_from_checkpoint``, and ``onnx`` ``<client>.onnx``.
        include_samples: Export a model that holds training samples, as KNNPer's does.
    """
    plain = check_choice("format", format, get_args(Format)) == "safetensors"
    if compact and not plain:
        raise ValueError("`compact` is for the safetensors format. Leave it out.")
    writer, folder = Writer(trainer, clients, new), Path(folder)
    simulation, names = writer.models.simulation, file_names(writer.clients)
    owners, manifest, shared, savers = simulation.member_names(), dict[str, Any](), {}, {}
    members = {owners.get(client, "") for client in writer.clients or simulation.ids[:1]}
    for member, name in file_names(sorted(members)).items() if owners else [("", "global")]:
        own = writer.models.members[member]
        shared[member] = _checked(own.shared_state_dict()) if plain else {}
        if programs or not shared[member]:
            writer.require_clients()
        entry = describe_module(trainer, own.simulation)
        entry["shared"] = SHARED.replace("global", name) if shared[member] else None
        program = Program(own.simulation) if programs or format == "onnx" else None
        savers[member] = program, LightningCheckpoint(own.simulation, entry) if format == "ckpt" else None, entry
        manifest = manifest or {"format_version": FORMAT_VERSION, "format": format, **writer.about, **entry}
        if owners:
            ids = [client for client in names if owners[client] == member]
            manifest.setdefault("members", {})[member] = entry | vars(own.simulation.member) | {"ids": ids}
    manifest |= {
        "compact": compact,
        "clients": {client: f"{name}.{format}" for client, name in names.items()},
        "programs": {client: f"{name}.pt2" for client, name in names.items() if programs},
    }

    def each(stage: Path) -> None:
        for client, state, attributes in writer.states(include_samples):
            path, common = stage / manifest["clients"][client], shared[member := owners.get(client, "")]
            program, checkpoint, _ = savers[member]
            if program and programs:
                program.save(state, attributes, stage / manifest["programs"][client])
            if program and format == "onnx":
                program.save_onnx(state, attributes, path)
            elif checkpoint:
                checkpoint.save(state, attributes, path)
            else:
                same = {k for k, v in _checked(state).items() if compact and k in common and torch.equal(v, common[k])}
                _save({k: v for k, v in state.items() if k not in same}, path, client=client, attributes=attributes)

    def finish(stage: Path) -> dict[str, Any]:
        for member in filter(shared.get, shared):
            _save(shared[member], stage / savers[member][2]["shared"])
        data = simulation.data
        own_code = data.collate_fn is not None or any(defines(data, hook) for hook in TRANSFER_HOOKS)
        described = data.preprocessing() | {"reader": None if own_code else data.describe_reader()}
        write_json(stage / PREPROCESSING, preprocessing := for_prediction(described, writer.clients))
        return manifest | {"holds": facts_in(manifest, preprocessing) + ["training samples"] * writer.has_samples}

    writer.write(folder, MANIFEST, each, finish, overwrite)
    return {client: folder / name for client, name in manifest["clients"].items()}


def _checked(state: dict[str, Any]) -> dict[str, Tensor]:
    if other := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(
            f"The model's `{other[0]}` is not a tensor, and safetensors holds only those. Make it a buffer, or use "
            "`--format ckpt`."
        )
    return state


def _save(state: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    path.parent.mkdir(exist_ok=True)
    tensors = {key: value.contiguous() for key, value in state.items()}
    write_synced(path, safetensors.torch.save(tensors, {"format": "pt"} | {k: v for k, v in metadata.items() if v}))
