"""Describes a run's module in JSON's types, and makes it again from that description."""

import hashlib
import inspect
import pkgutil
import re
from base64 import b64decode
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields, replace
from typing import Any

import safetensors.torch
import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser
from torch import Tensor, nn

from plfed.backends.group import as_group
from plfed.backends.simulation import Simulation
from plfed.client import AnyLightningModule, ClientModule, arguments_of, overrides
from plfed.data import DataInfo, FederatedDataModule
from plfed.data.samples.labels import TargetReader, TrainingTargets
from plfed.export.trust import ASK, importing_only, own_classes, refuse_remote_code
from plfed.metrics.outputs import OutputFormat
from plfed.models.group import PairedModel
from plfed.models.split import SplitModel, as_client_module
from plfed.runs.migration import Migration
from plfed.scoring.output_formats import prediction_format
from plfed.trainer import FederatedTrainer
from plfed.training.module.binding import lent
from plfed.training.module.snapshot import Snapshot
from plfed.training.module.stand_in import TrainerStandIn
from plfed.training.module.storable import decode
from plfed.utils.frozen_base import copy_module
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

# With these of torchvision's pretrained weights comes another network than without.
_SHAPING_WEIGHTS = re.compile(r"(googlenet|inception_v3) [A-Z0-9_]+|\S+ \w*SWAG\w*")
_BY_HAND = "In Python, pass an instance as `load_export(folder, model=...)`."


def describe_module(trainer: FederatedTrainer, simulation: Simulation) -> dict[str, Any]:
    """The entries of a manifest from which :func:`make_module` makes the module of ``simulation``."""
    module, info = simulation.model.module, known_info(simulation)
    trained = trainer.client_models().simulation
    shapes = [{name: slot.shape for name, slot in own.model.layout.slots.items()} for own in (trained, simulation)]
    if info.num_classes and shapes[0] == shapes[1]:  # New clients may lack the last classes.
        info = replace(info, num_classes=max(info.num_classes, known_info(trained).num_classes or 0))
    spec = None if trainer.config_text is None else yaml.safe_load(trainer.config_text)["model"]
    if simulation.member is not None:
        spec = _member_spec(simulation, spec)
    spec = spec or _given_arguments(module)
    is_nested = simulation.member is not None and "body" in spec.get("init_args", ())
    fill_in_sizes(spec.get("init_args") or {}, getattr(module, "task_info", None) or info)
    if simulation.data.collate_fn is not None and not overrides(module, "build"):
        info = replace(info, input_shape=())  # It may be the first sample's own.
    plain = {field.name: getattr(info, field.name) for field in fields(info)}
    # A tensor, such as word vectors, is known by its shape: the models' files hold its values.
    plain |= {name: {"shape": list(value.shape)} for name, value in plain.items() if isinstance(value, Tensor)}
    return {
        "model": spec,
        "from_config": trainer.config_text is not None or is_nested,
        "seed": simulation.options.seed,
        "revision": trainer._run.migration.revision,
        "info": plain | {"targets": _StoredTargets.describe(info, module)},
        "output": (form := output_format(simulation)) and asdict(form),
        "base": simulation.model.layout.base_description,
        "layers": layers_digest(module),
        "head": module.head_names if isinstance(module, SplitModel) else None,
    }


def _member_spec(simulation: Any, config: dict[str, Any] | None) -> dict[str, Any]:
    """How to make one member's module, from the run's ``config`` of the model if there is one."""
    group, member, kind = as_group(simulation.group), simulation.member, type(simulation.module)
    *members, shared = (own and _given_arguments(own) for own in (*group.members, *group._shared))
    given: dict[str, Any] = {"members": members, "shared": shared}
    if config is not None:
        given = config["init_args"] if group is simulation.group else {"members": [config]}
    spec = given["members"][member.position]
    if member.rank is not None and "init_args" in spec:
        spec["init_args"]["lora_rank"] = member.rank
    if kind is type(group.members[member.position]):
        return spec
    arguments = {"body": spec, "features": group.features}
    arguments |= {"shared": given.get("shared")} if issubclass(kind, PairedModel) else {}
    is_known = config is not None or all("init_args" in own for own in arguments.values() if isinstance(own, dict))
    return {"class_path": f"{kind.__module__}.{kind.__qualname__}"} | ({"init_args": arguments} if is_known else {})


def known_info(simulation: Simulation) -> DataInfo:
    """The shape of the task. Nothing is known of batches that only the model's own steps can read."""
    with suppress(TypeError):
        return simulation.data.info
    return DataInfo(())


def output_format(simulation: Simulation) -> OutputFormat | None:
    """What the module's predictions mean. A module that writes text, or that cannot predict, has no such format."""
    with suppress(RuntimeError):
        return None if getattr(simulation.model.module, "writes_text", False) else prediction_format(simulation)
    return None


class _StoredTargets(TrainingTargets):
    """Answers a module's ``build`` as the training targets did."""

    def __init__(self, shape: list[int], indicators: Any, counts: list[Any] | None) -> None:
        super().__init__((), TargetReader(), shape)
        self.indicators, self._counts = indicators, counts

    @staticmethod
    def describe(info: DataInfo, module: ClientModule) -> dict[str, Any] | None:
        """Counts are kept only if a user's own ``build`` asked for them. A ready model's serve its loss alone."""
        if (targets := info.targets) is None or not overrides(module, "build"):
            return None
        indicators, counts = vars(targets).get("indicators"), None  # It is there if the module has asked for it.
        if targets.counted and not getattr(module.build, "__module__", "").startswith("plfed."):
            if indicators == "multilabel":
                counts = targets.label_counts().tolist()
            elif info.num_classes:
                counts = targets.class_counts(info.num_classes).tolist()
        return {"shape": list(targets.shape), "indicators": indicators, "counts": counts}

    def class_counts(self, classes: int) -> Tensor:
        return torch.tensor(((self._counts or [1] * classes) + [0] * classes)[:classes])

    def label_counts(self) -> Tensor:
        return torch.tensor(self._counts or [[1] * self.width] * 2)


def _given_arguments(module: ClientModule) -> dict[str, Any]:
    """The class, and the arguments that the module was made with unless they include objects."""
    kind = type(module)
    spec: dict[str, Any] = {"class_path": f"{kind.__module__}.{kind.__qualname__}"}
    if (given := arguments_of(module)) is not None:
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if len(given[0]) <= len(names):
            spec["init_args"] = dict(zip(names, given[0], strict=False)) | given[1]
    return spec


def fill_in_sizes(arguments: dict[str, Any], info: DataInfo) -> None:
    """Give a ready model the data's sizes, so that its arguments alone build its layers."""
    if arguments.keys() & {"input_shape", "num_classes", "vocab_size"}:
        sizes = {
            "input_shape": list(info.input_shape),
            "num_classes": info.num_classes and max(info.num_classes, arguments.get("num_classes") or 0),
            "num_targets": None if info.num_classes else info.num_targets,
            "vocab_size": info.vocab_size,
        }
        if info.word_vectors is not None:
            sizes["embedding_dim"] = info.word_vectors.shape[1]
        arguments.update({name: size for name, size in sizes.items() if name in arguments})


def layers_digest(module: nn.Module) -> str:
    """A digest of the names and classes of the innermost layers, which also tells apart those without weights."""
    inner = ((name, own) for name, own in module.named_modules() if not any(own.children()))
    layers = sorted((name, (getattr(own, "cls_to_become", None) or type(own)).__name__) for name, own in inner)
    return hashlib.sha256(repr(layers).encode()).hexdigest()[:16]


def info_of(manifest: dict[str, Any]) -> DataInfo:
    """The shape of the task that an export was trained on."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"shape"}:
            return torch.zeros(value["shape"])
        if isinstance(value, dict) and "indicators" in value:
            return _StoredTargets(**value)
        return tuple(map(restored, value)) if isinstance(value, list) else value

    known = {field.name for field in fields(DataInfo)}
    return DataInfo(**{name: restored(value) for name, value in manifest["info"].items() if name in known})


def make_module(manifest: dict[str, Any], given: nn.Module | None, trust_code: bool) -> ClientModule:
    """The export's module, or the ``given`` one, built as it was for the run: under its seed, for its data."""
    with preserved_rng():
        seed_globals(derive_seed(manifest["seed"], "model"))
        module = as_client_module(_instantiate(manifest, trust_code) if given is None else given)
        Migration(manifest["revision"]).attributes(module)
        seed_globals(derive_seed(manifest["seed"], "model"))
        with lent(TrainerStandIn(module, FederatedDataModule())):
            if overrides(module, "build"):
                module.build(info_of(manifest))
            module.setup("fit")
            module.configure_model()
    if isinstance(module, SplitModel) and manifest.get("head"):
        module.head_names = tuple(manifest["head"])
    return module


def with_attributes(module: ClientModule, text: str) -> ClientModule:
    """A copy of ``module`` with a client's exported attributes, or itself if there are none."""
    if text:
        found = decode(safetensors.torch.load(b64decode(text)), Snapshot({}), torch.device("cpu"), plain=True)
        layers = dict((module := copy_module(module)).named_modules(prefix="self"))
        for (path, key), value in found.items():
            setattr(layers[path], key, value)
    return module


def arguments_in(manifest: dict[str, Any]) -> dict[str, Any]:
    """The module's arguments, without the weights that it started from: an export has every trained tensor."""
    arguments = dict(manifest["model"].get("init_args") or {})
    starts_from_weights = manifest["model"]["class_path"].startswith("plfed.") and arguments.get("weights")
    shaping = _SHAPING_WEIGHTS.fullmatch(f"{arguments.get('name')} {arguments.get('weights')}")
    return arguments | ({"weights": None} if starts_from_weights and not shaping and manifest["base"] is None else {})


def _instantiate(manifest: dict[str, Any], trust_code: bool) -> Any:
    path, arguments = manifest["model"]["class_path"], arguments_in(manifest)
    if not trust_code:
        if path not in own_classes():
            raise ValueError(f"The export's model is a {path}, which is not plfed's. {ASK} {_BY_HAND}")
        refuse_remote_code(manifest["model"])
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        why = f"The export's model is a {path}, which cannot be imported here ({error})"
        raise ImportError(f"{why}. Put its module in the working folder. {_BY_HAND}") from None
    if not (isinstance(kind, type) and issubclass(kind, AnyLightningModule)):
        raise TypeError(f"The export names {path} as its model, which is no LightningModule. Export the run again.")
    if "init_args" not in manifest["model"] and not manifest["from_config"]:
        raise ValueError(f"The {kind.__name__} was made from Python objects, which an export cannot hold. {_BY_HAND}")
    if not manifest["from_config"]:
        try:
            inspect.signature(kind.__init__).bind(None, **arguments)
        except TypeError as error:
            raise TypeError(f"The export does not say how to make its {kind.__name__} ({error}). {_BY_HAND}") from None
        return kind(**arguments)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(AnyLightningModule, "model", fail_untyped=False)
    try:
        with nullcontext() if trust_code else importing_only():
            parsed = parser.parse_object({"model": manifest["model"] | {"init_args": arguments}})
            return parser.instantiate(parsed).model
    except ArgumentError as error:
        raise ValueError(f"The export's model cannot be made: {error} {'' if trust_code else ASK}") from None
