"""Writes the clients' models with what is needed to use them: whose may leave a run, and into what folder."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import Subset

from plfed import __version__
from plfed.backends.simulation import Simulation
from plfed.client import defines
from plfed.export.formats import LightningCheckpoint, Program
from plfed.export.modules import describe_module
from plfed.privacy.base import statement
from plfed.scoring.pooled_state import tensor_changes
from plfed.site.inference import predict
from plfed.trainer import FederatedTrainer
from plfed.training.module.rules import PredictionRule, holds_samples
from plfed.training.module.snapshot import Changes, Snapshot, label
from plfed.training.module.stand_in import TRANSFER_HOOKS
from plfed.training.module.storable import encode
from plfed.utils.atomic import Staging, is_inside, write_synced
from plfed.utils.checks import check_choice
from plfed.utils.file_names import file_names

Format = Literal["safetensors", "ckpt", "onnx"]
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
_ASK = "To hand them out with it, set `--include_samples true`."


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
        _write_json(stage / PREPROCESSING, preprocessing := _for_prediction(described, writer.clients))
        found = manifest["info"] | (manifest["info"]["targets"] or {}) | preprocessing
        facts = [words for key, words in _FACTS.items() if found.get(key)]
        return manifest | {"holds": facts + ["training samples"] * writer.has_samples}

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


def _for_prediction(preprocessing: dict[str, Any], clients: Sequence[str]) -> dict[str, Any]:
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


class Writer:
    """Writes the models of ``clients``: by default everyone's, but under client-level privacy no one's.

    Attributes:
        about: The entries that the manifest of every format has.
        has_samples: Whether a model that was written holds training samples.
    """

    def __init__(self, trainer: FederatedTrainer, clients: Sequence[str] | None, new: bool) -> None:
        self.models, self._trainer = trainer.client_models(new=new), trainer
        privacy = statement(trainer.client_models().simulation, self.models.simulation)
        everyone = () if privacy and privacy["level"] == "client" else self.models.ids
        self.clients = list(dict.fromkeys(everyone if clients is None else clients))
        self.models.indices(self.clients)
        self.has_samples = False
        times = [row["seconds"] for row in trainer.history]  # They tell runs apart, and are no function of the data.
        self.about: dict[str, Any] = {
            "plfed_version": __version__,
            "algorithm": type(trainer.algorithm).__name__,
            "round": trainer.current_round,
            "run": hashlib.sha256(repr([times, new]).encode()).hexdigest() if times else None,
            "privacy": privacy,
        }

    def require_clients(self) -> None:
        if not self.clients:
            raise ValueError(
                "This export would hold no model. Name its `clients`: under ClientPrivacy a personal model has no "
                "noise, and is exported only by name."
            )

    def states(self, include_samples: bool = False) -> Iterator[tuple[str, dict[str, Tensor], str]]:
        """This rank's share of the models, each with its attributes."""

        def read(own: Simulation, _: str, rule: PredictionRule | None) -> tuple[dict[str, Tensor], str]:
            return own.model.state_dict() | (rule.state_dict() if rule else {}), self._attributes(own, include_samples)

        found = (own.each(self.clients, partial(read, own.simulation)) for own in self.models.members.values())
        for client, (state, attributes) in chain(*found):
            self.has_samples |= holds_samples(state)
            if self.has_samples and not include_samples:
                raise ValueError(f"A model of {self.about['algorithm']} holds its client's training samples. {_ASK}")
            yield client, state, attributes

    def _attributes(self, own: Simulation, include_samples: bool) -> str:
        """As text, the single numbers that the loaded client has set on its module, and what else it predicts with."""
        model, is_private = own.model, (self.about["privacy"] or {}).get("level") == "sample"
        if is_private and tensor_changes(model):
            raise ValueError("A hook changes the model's tensors outside training, where ε does not hold. Remove it.")
        stored, kept = {id(t) for t in model.module.state_dict(keep_vars=True).values()}, Changes()
        for name, value in model.changed_attributes().items():
            is_single = isinstance(value, int | float | None) or getattr(value, "ndim", None) == 0
            if name.startswith("self.") and (is_single or (self._predicts(own) and not self._predicts(own, name))):
                if is_private:
                    raise ValueError(f"`{label(name)}` is set outside training, where ε does not hold. Remove it.")
                if not (is_single or include_samples or id(value) in stored):
                    raise ValueError(f"The model predicts with `{label(name)}`, which may hold samples. {_ASK}")
                kept |= {} if id(value) in stored else {name.rpartition(".")[::2]: value}
        return b64encode(safetensors.torch.save(encode(kept, Snapshot({})))).decode() if kept else ""

    def _predicts(self, simulation: Simulation, without: str = "self.") -> bool:
        """Whether prediction works with something useless in the place of an attribute."""
        path, _, key = without.rpartition(".")
        with simulation.model.rehearsal(), suppress(Exception):
            vars(simulation.model.holders[path])[key] = object()
            predict(simulation.runtime, Subset(next(iter(simulation.clients.train.values())), [0, 0]))
            return True
        return False

    def write(
        self, folder: Path, index: str, each: Callable[[Path], None], finish: Callable[[Path], Any], overwrite: bool
    ) -> None:
        """Every rank writes by ``each``, and the first by ``finish``, which returns the contents of ``index``.

        An earlier export gives way with ``overwrite``, or if it is the same run's and each of its files is renewed.
        """
        ranks, another = self._trainer.ranks, "Choose another folder, or set `overwrite`."
        if ranks.size == 1 and not self._trainer.is_global_zero:
            return  # Another task of the job does the same work.
        staging = ranks.on_first(lambda: Staging(folder, index))

        def publish() -> None:
            _write_json(staging.path / index, finish(staging.path))
            names = set(staging.names())
            if taken := sorted(name for name in names - earlier if (folder / name).exists()):
                raise FileExistsError(f"{folder / taken[0]} is not from an export. Choose another folder.")
            if (lost := sorted(earlier - names)) and not overwrite:
                raise FileExistsError(f"{folder} holds an export with other files, such as {lost[0]}. {another}")
            staging.publish(earlier)

        try:
            runs, earlier = ranks.on_first(lambda: _earlier_export(folder))
            if not overwrite and any(run is None or run != self.about["run"] for run in runs):
                raise FileExistsError(f"{folder} holds another run's export. {another}")
            ranks.on_each(lambda: each(staging.path))
            self.has_samples = any(ranks.gather(self.has_samples))
            ranks.on_first(publish)
        finally:
            if ranks.rank == 0:
                staging.close()


def _earlier_export(folder: Path) -> tuple[list[str | None], set[str]]:
    """The runs whose exports, of any format, are in ``folder``, and the files that they consist of."""
    runs, files = [], set()
    for index, beside in ((MANIFEST, [PREPROCESSING]), (ADAPTERS, ["config.json"])):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            manifest = json.loads((folder / index).read_bytes())
            models = [*manifest["clients"].values(), *manifest.get("programs", {}).values()]
            models += [member["shared"] or "" for member in manifest.get("members", {}).values()]
            runs.append(manifest["run"])
            names = [index, *beside, manifest.get("shared") or "", *models, *(f"{name}.data" for name in models)]
            for path in (folder / name for name in names if is_inside(name)):
                found = filter(Path.is_file, (path, *path.glob("adapter_*")))
                files |= {file.relative_to(folder).as_posix() for file in found}
    return runs, files


def _write_json(path: Path, contents: Any) -> None:
    write_synced(path, (json.dumps(contents, indent=2, ensure_ascii=False) + "\n").encode())
