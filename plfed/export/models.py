"""Writes the clients' models, as safetensors, programs, ONNX files or checkpoints, with what is needed to use them."""

import hashlib
import io
import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, get_args

import lightning
import safetensors.torch
import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection
from torch.utils.data import Subset

from plfed import __version__
from plfed.backends.simulation import Simulation
from plfed.client import defines, overrides, users_module
from plfed.data import FederatedDataModule
from plfed.export.modules import arguments_in, describe_module, fill_in_sizes, with_attributes
from plfed.privacy.base import statement
from plfed.scoring.epochs import tensor_changes
from plfed.site.inference import predict
from plfed.trainer import FederatedTrainer
from plfed.training.module.binding import lent
from plfed.training.module.rules import PredictionRule, holds_rule, holds_samples, load_client_state
from plfed.training.module.snapshot import Changes, Snapshot, label
from plfed.training.module.stand_in import TRANSFER_HOOKS, TrainerStandIn
from plfed.training.module.storable import encode
from plfed.utils.atomic import Staging, is_inside, write_synced
from plfed.utils.checks import check_choice, import_extra
from plfed.utils.configured import defaults_of
from plfed.utils.file_names import file_names
from plfed.utils.frozen_base import copy_module, with_base
from plfed.utils.internals import hyperparameter_entries, tree_flatten, tree_map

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
_SAMPLES_SEEN = 32
_SIZES = ("input_shape", "num_classes", "num_targets", "vocab_size")
_OTHERWISE = "Export without `format`, and open the model with `load_export`."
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
        why = f"The model's `{other[0]}` is not a tensor, and safetensors holds only those"
        raise TypeError(f"{why}. Make it a buffer, or use `--format ckpt`.")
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
    """Writes the models of ``clients``: by default everyone's, but under client-level privacy no one's."""

    def __init__(self, trainer: FederatedTrainer, clients: Sequence[str] | None, new: bool) -> None:
        self.models, self._trainer = trainer.client_models(new=new), trainer
        privacy = statement(trainer.client_models().simulation, self.models.simulation)
        everyone = () if privacy and privacy["level"] == "client" else self.models.ids
        self.clients = list(dict.fromkeys(everyone if clients is None else clients))
        self.models.indices(self.clients)
        self.has_samples = False  # Whether a model that was written holds training samples.
        times = [row["seconds"] for row in trainer.history]  # They tell runs apart, and are no function of the data.
        self.about: dict[str, Any] = {  # The entries that the manifest of every format has.
            "plfed_version": __version__,
            "algorithm": type(trainer.algorithm).__name__,
            "round": trainer.current_round,
            "run": hashlib.sha256(repr([times, new]).encode()).hexdigest() if times else None,
            "privacy": privacy,
        }

    def require_clients(self) -> None:
        if not self.clients:
            why = "under ClientPrivacy a personal model has no noise, and is exported only by name"
            raise ValueError(f"This export would hold no model. Name its `clients`: {why}.")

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


class Program:
    """The module's ``forward`` in eval mode on the CPU, for any batch size and any length that it can take.

    It is traced once for all clients, unless each has attributes or a prediction rule, which become constants.
    The example is stored in every file, so it has neither the values nor the length of a client's sample.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._dtype, self._shapes = simulation.model.layout.dtype, ShapesCollection()
        self._module = module = copy_module(simulation.model.module).to("cpu", self._dtype).eval()
        if (example := _root(module).example_input_array) is None:
            self._call: tuple[Any, Any] = (self._from_samples(simulation),), {}
        else:  # As in Lightning, a tuple holds the arguments and a dict the keywords.
            blank = tree_map(lambda leaf: self._blank([leaf], Dim.AUTO), example)
            self._call = ((), blank) if isinstance(blank, dict) else (blank if type(blank) is tuple else (blank,), {})
        self._program = self._trace(module)
        self._onnx: Any = None

    def _from_samples(self, simulation: Simulation) -> Any:
        datasets = list(islice(simulation.clients.train.values(), _SAMPLES_SEEN))
        batches = simulation.runtime.loader.samples(datasets).in_order(slice(0, len(datasets)), 1)
        try:
            inputs = [tree_flatten(self._module.split_batch(batch)[0]) for _, batch in islice(batches, _SAMPLES_SEEN)]
        except TypeError as error:
            raise TypeError(f"{error} For a program, the module's `example_input_array` is enough.") from None
        alike = zip(*(leaves for leaves, structure in inputs if structure == inputs[0][1]), strict=True)
        return inputs[0][1].unflatten([self._blank(leaves, None) for leaves in alike])

    def _blank(self, leaves: Any, other_axes: Any) -> Any:
        """Ones in the place of these tensors. An axis in which they differ, or of token ids, is a length."""
        if not isinstance(first := leaves[0], Tensor) or not first.ndim:
            return first
        shape, axes = [2], {0: Dim.DYNAMIC}
        for axis in range(1, first.ndim):
            varies = len({leaf.shape[axis] for leaf in leaves}) > 1
            shape.append((8 if first.ndim < 4 else 64) if varies else first.shape[axis])
            axes[axis] = Dim.DYNAMIC if varies else other_axes if first.is_floating_point() else Dim.AUTO
        blank = torch.ones(shape, dtype=self._dtype if first.is_floating_point() else first.dtype)
        self._shapes[blank] = axes
        return blank

    def _trace(self, module: Any) -> Any:
        try:
            with redirect_stderr(io.StringIO()):  # A failed trace prints its whole graph.
                return torch.export.export(_root(module), *self._call, dynamic_shapes=self._shapes, strict=False)
        except Exception as error:
            name, reason = type(_root(module)).__name__, str(error).strip().partition("\n")[0][:200]
            hint = "Give it an `example_input_array` if `forward` takes other inputs, or export without"
            raise ValueError(f"torch.export cannot trace {name}: {reason}. {hint} `programs` and `onnx`.") from error

    def _of(self, state: Mapping[str, Tensor], attributes: str) -> Any:
        module = load_client_state(with_attributes(self._module, attributes), state)  # The program holds its tensors.
        return self._trace(module) if attributes or holds_rule(state) else self._program

    def save(self, state: Mapping[str, Tensor], attributes: str, path: Path) -> None:
        torch.export.save(self._of(state, attributes), contents := io.BytesIO())
        write_synced(path, contents.getvalue())

    def save_onnx(self, state: Mapping[str, Tensor], attributes: str, path: Path) -> None:
        import_extra("onnxscript", "onnx", "The onnx format")
        program = self._of(state, attributes)
        if self._onnx is None or program is not self._program:
            # Without folding, the graph's initializers stay the module's own tensors. ONNX Runtime folds as it loads.
            self._onnx = torch.onnx.export(program, optimize=False, verbose=False)
            for node in self._onnx.model.graph.all_nodes():
                node.metadata_props.clear()  # Stack traces, with this machine's paths.
        self._onnx.save(path)


def _root(module: Any) -> Any:
    """The module whose ``example_input_array`` gives the program's arguments, if any does."""
    return next((own for own in (module, users_module(module)) if own.example_input_array is not None), module)


class LightningCheckpoint:
    """Saves the user's own ``LightningModule`` if the run wraps one, and else the run's module."""

    def __init__(self, simulation: Simulation, manifest: dict[str, Any]) -> None:
        self._module = module = copy_module(simulation.model.module).cpu()
        self._owner = users_module(module)
        self._entries: dict[str, Any] = hyperparameter_entries(self._owner)
        self._entries |= {"pytorch-lightning_version": lightning.__version__, "epoch": 0, "global_step": 0}
        if self._owner is not module:
            return
        arguments, is_ready = arguments_in(manifest), type(module).__module__.startswith("plfed.")
        if is_ready and (info := getattr(module, "task_info", None)):
            arguments = {name: None for name in defaults_of(type(module)) if name in _SIZES} | arguments
            fill_in_sizes(arguments, info)
        if is_ready or not module.hparams:
            self._entries |= {"hyper_parameters": arguments, "hparams_name": "kwargs"}
        if overrides(module, "build") and not (is_ready and self._builds_alone()):
            why = "makes layers from the data in `build`, which `load_from_checkpoint` does not call"
            raise ValueError(f"{type(module).__name__} {why}. {_OTHERWISE}")

    def _builds_alone(self) -> bool:
        with suppress(TypeError, ValueError, RuntimeError, AttributeError):
            type(self._module)(**self._entries["hyper_parameters"]).load_state_dict(self._module.state_dict())
            return True
        return False

    def save(self, state: Mapping[str, Any], attributes: str, path: Path) -> None:
        if holds_rule(state):
            raise ValueError(f"This algorithm predicts by a rule, which a checkpoint cannot hold. {_OTHERWISE}")
        module = load_client_state(with_attributes(self._module, attributes), state)
        tensors = state if self._owner is self._module else with_base(module, state)
        checkpoint = self._entries | {"state_dict": dict(tensors)}
        with lent(TrainerStandIn(module, FederatedDataModule())):
            users_module(module).on_save_checkpoint(checkpoint)
        torch.save(checkpoint, contents := io.BytesIO())
        write_synced(path, contents.getvalue())
