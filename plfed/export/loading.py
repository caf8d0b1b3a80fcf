"""Opens an export for prediction, with no run folder and no training data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from plfed.backends.group import module_of
from plfed.client import ClientModule, context_of
from plfed.data import FederatedDataModule
from plfed.data.clients import take
from plfed.data.inputs import Request
from plfed.data.io.files import existing
from plfed.data.io.tables.sheet import listed
from plfed.data.io.text import read_json
from plfed.data.readers import read_new_input, transform_of
from plfed.data.words import Tokenizer
from plfed.export.models import FORMAT_VERSION, MANIFEST, PREPROCESSING, SHARED
from plfed.export.modules import info_of, layers_digest, make_module, with_attributes
from plfed.export.predictions import Describer, Row, check_output, predicted_rows, write_rows
from plfed.export.trust import ASK
from plfed.metrics.outputs import OutputFormat
from plfed.models.group import FedKDModel, FedMRLModel, PairedModel
from plfed.models.split import as_client_module
from plfed.runs.migration import migrate_export
from plfed.scoring.client_models import check_clients
from plfed.training.loader import map_inputs
from plfed.training.module.binding import lent
from plfed.training.module.rules import PREFIX, load_client_state
from plfed.training.module.stand_in import Hooks, TrainerStandIn
from plfed.utils.atomic import is_inside
from plfed.utils.frozen_base import check_same_base, copy_module, describe_base, with_base
from plfed.utils.internals import tree_map, tree_map_only
from plfed.utils.seeding import preserved_rng

_BATCH_SIZE, _GLOBAL = 128, "global"
_PAIRED = {kind.__name__: kind for kind in (PairedModel, FedKDModel, FedMRLModel)}


def load_export(
    folder: str | Path, model: nn.Module | None = None, tokenizer: Tokenizer | None = None, trust_code: bool = False
) -> "Export":
    """Open a folder that ``plfed export`` wrote.

    Args:
        folder: The export.
        model: An instance of the run's module, where the export cannot make one. It is left as it is.
        tokenizer: The run's own tokenizer function, if it had one.
        trust_code: Import and run the model class and the tokenizer that the export names, even if not plfed's.
    """
    return Export(Path(folder).expanduser(), model, tokenizer, trust_code)


class Export:
    """The clients' models and the preprocessing of one run, as :func:`load_export` opens them. It runs on the CPU.

    Attributes:
        clients: The ids of the clients that it has models for, or ``global`` if it holds the shared part alone.
        info: The shape of the task, with the names of the classes.
        manifest: The contents of ``manifest.json``.
        preprocessing: The contents of ``preprocessing.json``.
    """

    def __init__(self, folder: Path, model: nn.Module | None, tokenizer: Tokenizer | None, trust_code: bool) -> None:
        model = None if model is None else as_client_module(model)
        self.folder, self._given, self._tokenizer, self._trust_code = folder, model, tokenizer, trust_code
        self.manifest, self.preprocessing = _read_export(folder)
        self._files: dict[str, str] = self.manifest["clients"] or {_GLOBAL: SHARED}
        self.clients: list[str] = list(self._files)
        self.info, self._members = info_of(self.manifest), dict[str, Export]()
        for entry in self.manifest.get("members", {}).values():
            own = copy(self)
            own.manifest, own.info, own._members = self.manifest | entry, info_of(entry), {}
            if model is not None:
                kind = _PAIRED.get(entry["model"]["class_path"].rpartition(".")[2])
                own._given = module_of(model, entry["position"], entry["rank"], kind)
            self._members |= dict.fromkeys(entry["ids"], own)

    def _of(self, client: str) -> "Export":
        """The export of the client's member, where models differ."""
        check_clients([client], self.clients)
        return self._members.get(client, self)

    def predict(
        self,
        inputs: str | Path,
        client: str | None = None,
        keep: Sequence[str] = (),
        output: str | Path | None = None,
        input_format: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        """A row for each raw input, in order: the client, the input's name, the prediction and its probabilities.

        Args:
            inputs: A file or folder of raw input, in the form of the training data.
            client: The client whose model predicts. Without one, each row of a table goes to the client that it names.
            keep: Columns of a table to carry into the rows, such as an id.
            output: A CSV file to write the rows to as well.
            input_format: How the input is written, where that differs from the training files.
        """
        check_output(inputs, output)
        client = client if self.manifest["clients"] else client or _GLOBAL
        check_clients([] if client is None else [client], self.clients)
        if (reader := self.preprocessing["reader"]) is None:
            why = "The run's data was read by code of its own, which an export cannot hold"
            hint = "Predict with the run instead, or give prepared inputs to `load_export(...).outputs`"
            raise ValueError(f"{why}. {hint}.")
        if reader.get("lacks_format") and input_format is None:
            lacking = "`client_column`, `missing_values`, `decimal` or `date_format`"
            hint = "Give those that it had as `input_format` (`{}` for none), or export the run again"
            raise ValueError(f"An export of format 1 does not hold the run's {lacking}. {hint}.")
        named = reader.get("tokenizer", "basic_english")
        if not (self._tokenizer or self._trust_code or named == "basic_english" or named.startswith("str.")):
            raise ValueError(f"The export's tokenizer is the function {named}. {ASK} Or pass it as `tokenizer`.")
        transform = transform_of(self.preprocessing)
        request = Request(inputs, client, self.clients, listed(keep), input_format or {})
        found = read_new_input(self.preprocessing, request, self._tokenizer)

        def predict(datasets: Mapping[str, Any]) -> dict[str, Any]:
            return {owner: self._run(owner, dataset, transform) for owner, dataset in datasets.items()}

        rows = predicted_rows(found, request, predict, self._describer)
        if output is not None:
            write_rows(rows, output)
        return rows

    def outputs(self, client: str, inputs: Any) -> Any:
        """A client's outputs for a tensor or a map-style dataset of inputs that are ready for the model."""
        return self._run(client, TensorDataset(inputs) if isinstance(inputs, Tensor) else inputs)

    def model(self, client: str) -> ClientModule:
        """A module of its own with the client's weights, in eval mode."""
        module, state = copy_module(self._of(client)._built), self.state_dict(client)
        with safe_open(self.folder / self._files[client], "pt") as file:
            module = with_attributes(module, (file.metadata() or {}).get("attributes", ""))
        types = {own.dtype for key, own in state.items() if own.is_floating_point() and not key.startswith(PREFIX)}
        if types == {torch.float64}:
            module.double()
        if not self.manifest["clients"] and module.state_dict().keys() - with_base(module, state).keys():
            raise ValueError(f"{self.folder} holds the shared part of the model alone. Export with `--clients`.")
        try:
            load_client_state(module, state)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            why = f"The weights in {self.folder} do not fit the {type(module).__name__}: {cause}"
            raise ValueError(f"{why} In Python, pass the run's module as `load_export(folder, model=...)`.") from None
        context_of(module).client, context_of(module).rounds.current = client, self.manifest["round"]
        return module.eval()

    def state_dict(self, client: str) -> dict[str, Tensor]:
        """The client's tensors, with the shared ones if the export is compact."""
        return self._of(client)._shared | self._tensors(self._files[client])

    @cached_property
    def _shared(self) -> dict[str, Tensor]:
        name = self.manifest.get("compact") and self.manifest["shared"]
        return self._tensors(name) if name else {}

    def _describer(self, client: str) -> Describer:
        own = self._of(client)
        return Describer(own._built, own.info, (form := own.manifest["output"]) and OutputFormat(**form))

    def _tensors(self, name: str) -> dict[str, Tensor]:
        if not is_inside(name):
            raise ValueError(f"The manifest of {self.folder} names {name}, which is outside it. Export the run again.")
        try:
            return safetensors.torch.load((self.folder / name).read_bytes())
        except (SafetensorError, FileNotFoundError):
            raise ValueError(f"{self.folder / name} is missing or damaged. Copy the export again.") from None

    @cached_property
    def _built(self) -> ClientModule:
        module = make_module(self.manifest, None if self._given is None else copy_module(self._given), self._trust_code)
        check_same_base(self.manifest["base"], describe_base(module))
        is_ready = self._given is None and type(module).__module__.startswith("plfed.")  # Its arguments fix its layers.
        if not is_ready and self.manifest["layers"] not in (None, layers_digest(module)):
            why = f"The {type(module).__name__} has other layers than in training, such as another activation"
            raise ValueError(f"{why}. Use the module as it was trained.")
        return module.cpu()

    def _run(self, client: str, dataset: Any, transform: Callable[[Tensor], Tensor] | None = None) -> Any:
        if not len(dataset):
            raise ValueError("There is nothing to predict. Give at least one input.")
        module, outputs = self.model(client), []
        dtype = torch.float64 if any(own.dtype == torch.float64 for own in module.parameters()) else torch.float32
        cast = partial(tree_map_only, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        trainer, context_of(module).stage = TrainerStandIn(module, FederatedDataModule()), "predict"
        epoch = Hooks(module, trainer).predicting(module.predict_step)
        with torch.no_grad(), preserved_rng(), lent(trainer), epoch as step:
            for index, start in enumerate(range(0, len(dataset), _BATCH_SIZE)):
                batch = module.on_before_batch_transfer(take(dataset, range(len(dataset))[start:][:_BATCH_SIZE]), 0)
                batch = module.transfer_batch_to_device(batch, torch.device("cpu"), 0)
                batch = module.on_after_batch_transfer(cast(map_inputs(batch, transform) if transform else batch), 0)
                outputs.append(step(cast(batch), index))
        return cast(tree_map(lambda *pieces: torch.cat(pieces), *outputs))


def _read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the preprocessing of the export in ``folder``, both as the current version has them."""
    folder = existing(folder)
    if not (folder / MANIFEST).is_file():
        inner = next(folder.glob(f"*/{PREPROCESSING}"), None)
        hint = f"Did you mean {inner.parent}?" if inner else "Give a folder that `plfed export` wrote."
        raise FileNotFoundError(f"{folder} is no export: it has no {MANIFEST}. {hint}")
    manifest = _read(folder / MANIFEST, "format_version", "clients", "model", "shared", "round")
    if (version := manifest["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{folder} has format version {version}, which this release does not read. Upgrade plfed.")
    if manifest.get("format", "safetensors") != "safetensors":
        raise ValueError(f"{folder} holds {manifest['format']} files, for other programs. Export without `format`.")
    return migrate_export(manifest, _read(folder / PREPROCESSING))


def _read(file: Path, *keys: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(contents := read_json(file), dict) and contents.keys() >= set(keys):
            return contents
    raise ValueError(f"{file} is damaged, or is not an export's. Copy the export again.")
