"""Describes a Python program's objects as configs, and makes each run's own objects from them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from torch import nn

from plfed.client import is_lightning_module
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.models import GaussianModel
from plfed.models.around_body import AroundBody
from plfed.models.base import SupervisedModel
from plfed.models.split import as_client_module
from plfed.site.preparation import check_arguments
from plfed.study.design import Config, arguments_of, describe_setting, key_paths, own_arguments, with_setting
from plfed.study.folder import config_text
from plfed.study.own_code import digest_of_own_code
from plfed.study.planning import Scope
from plfed.study.training import Parts
from plfed.trainer import FederatedTrainer
from plfed.utils.configured import Configured, defaults_of, describe
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

Model = nn.Module | Callable[..., nn.Module]
Algorithms = Sequence[Algorithm] | Mapping[str, Algorithm]

_OPTIMIZER_ATTRIBUTES = ("lr", "momentum", "weight_decay")
_DATA_ATTRIBUTES = ("batch_size", "val_fraction", "folds", "fold", "stratify", "new_clients")


class Objects:
    """The source of a study that was started from Python. The objects that it is given are never changed."""

    def __init__(
        self, model: Model, data: FederatedDataModule, algorithms: Algorithms, trainer: Mapping[str, Any], scope: Scope
    ) -> None:
        if refused := sorted(trainer.keys() & {"run_dir", "barebones"}):
            raise ValueError(f"A study gives each run a folder in `output`. Remove `{refused[0]}`.")
        self._given, self._algorithms = {"model": model, "data": data}, _named(algorithms)
        self._varied = scope.varied
        self._objects: dict[str, Any] = {}  # The objects among the settings' values, by their descriptions.
        bound = inspect.signature(FederatedTrainer).bind(**trainer)
        bound.apply_defaults()
        self._trainer = dict(bound.arguments)
        self.entries = {name: self._config(name, model, data) for name in self._algorithms}
        self.fixed = {
            name: {f"algorithm.{key}" for key in own_arguments(own) if key in defaults_of(type(own))}
            for name, own in self._algorithms.items()
        }

    def configure(self, entry: str, setting: Mapping[str, Any]) -> tuple[Config, str]:
        """Its objects are made once, for their constructors to check it."""
        model, data = (setting.get(group, own) for group, own in self._given.items())
        config = self._config(entry, model, data)
        for group in setting.keys() & self._given:
            config[group]["object"] = next(label for label, own in self._varied[group].items() if own is setting[group])
        for option, value in ((option, value) for option, value in setting.items() if option not in self._given):
            group, argument, *_ = *option.split("."), ""
            if group == "data" and argument in (arguments := _data_arguments(data)):
                arguments_of(config, "data").setdefault(argument, _described(arguments[argument]))
            is_known = option in {path.replace(".init_args", "") for path in key_paths(config)}
            if not is_known and group != "model":
                raise ValueError(f"There is no option {option} to set from Python.")
            if not is_known and is_lightning_module(model):
                raise ValueError(
                    f"{option} cannot be changed in a built model. Give its class, or a function that makes it."
                )
            first = self._objects.setdefault(repr(described := _described(value)), value)
            if first is not value and isinstance(described, str) and first != value:
                raise ValueError(
                    f"Two values of {option} cannot be told apart. Give a number or a word that makes each."
                )
            config = with_setting(config, {option: described})
        *parts, trainer = self.instantiate(entry, config, None)
        return config, digest_of_own_code(model, *parts, trainer.callbacks)

    def instantiate(self, entry: str, config: Config, run_dir: Path | None) -> Parts:
        model, data = (
            self._varied.get(group, {}).get(config[group].get("object"), own) for group, own in self._given.items()
        )
        options = self._changed(self._trainer, config["trainer"])
        options.update(run_dir=run_dir, callbacks=deepcopy(options["callbacks"]))
        trainer = FederatedTrainer(**options)
        trainer.config_text = config_text(config)
        defaults, ours = _model_options(model), arguments_of(config, "model")
        changes = {k: self._objects.get(repr(v), v) for k, v in ours.items() if k not in defaults or v != defaults[k]}
        entry = entry if entry in self.entries else entry.rpartition(" (")[0]  # A row may end in a privacy budget.
        algorithm = self._remade(self._algorithms[entry], config["algorithm"])
        data = self._new_data(data, arguments_of(config, "data"))
        return as_client_module(_new_model(model, changes, trainer.seed)), data, algorithm, trainer

    def complete(self, config: Config) -> Config:
        defaults = inspect.signature(FederatedTrainer).parameters
        return config | {"trainer": {name: own.default for name, own in defaults.items()} | config["trainer"]}

    def _config(self, entry: str, model: Model, data: FederatedDataModule) -> Config:
        example, algorithm = _new_model(model, {}, self._trainer["seed"]), self._algorithms[entry]
        check_arguments(data, algorithm)
        as_client_module(example)
        return {
            "python": {"layers": repr(example).splitlines(), "model": _plain(vars(example) | dict(example.hparams))},
            "model": _spec(example, _model_options(model)),
            "data": _spec(data, {name: getattr(data, name) for name in _DATA_ATTRIBUTES}),
            "trainer": {name: _described(value) for name, value in self._trainer.items()},
            "algorithm": _described(algorithm),
        }

    def _new_data(self, given: FederatedDataModule, described: Mapping[str, Any]) -> FederatedDataModule:
        """A copy, or a new instance if an argument of the source itself differs."""
        data, own = copy(given), {key: value for key, value in described.items() if key not in _DATA_ATTRIBUTES}
        arguments = _data_arguments(given)
        if changes := {k: self._remade(arguments[k], v) for k, v in own.items() if v != _described(arguments[k])}:
            data = type(given)(**given._arguments | changes)
            for name in {"augment", "transform", "collate_fn"} - changes.keys():  # These may have been set later.
                setattr(data, name, getattr(data, name) or getattr(given, name))
        for name in _DATA_ATTRIBUTES:
            setattr(data, name, described[name])
        data._forget_setup()
        return data

    def _changed(self, arguments: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
        """``arguments``, with what differs in a description of them put in."""
        return {name: self._remade(own, after[name]) if name in after else own for name, own in arguments.items()}

    def _remade(self, value: Any, after: Any) -> Any:
        if _described(value) == after:
            return value
        if repr(after) not in self._objects and isinstance(after, dict) and "class_path" in after:
            known = (value, *self._objects.values())
            value = next(own for own in known if _spec(own, {})["class_path"] == after["class_path"])
            return type(value)(**self._changed(value._arguments, after["init_args"]))
        return self._objects.get(repr(after), after)


def _data_arguments(data: FederatedDataModule) -> dict[str, Any]:
    """The arguments that a source can be made anew with. Datasets that were handed in have none."""
    kept = {name: getattr(data, name) for name in ("partition", "test_fraction") if hasattr(data, name)}
    return {} if type(data) is FederatedDataModule else defaults_of(type(data)) | data._arguments | kept


def _model_options(model: Model) -> dict[str, Any]:
    """What a setting may change: a function's plain arguments, or the optimizer's numbers of a ready model."""
    if not is_lightning_module(model):
        return _plain({name: own.default for name, own in inspect.signature(model).parameters.items()})
    ready = getattr(type(model), "configure_optimizers", None) is SupervisedModel.configure_optimizers
    unstated = set(_OPTIMIZER_ATTRIBUTES) - set(model._stated) if isinstance(model, AroundBody | GaussianModel) else ()
    return {name: None if name in unstated else getattr(model, name) for name in _OPTIMIZER_ATTRIBUTES if ready}


def _new_model(given: Model, changes: Mapping[str, Any], seed: int) -> Any:
    if is_lightning_module(given):
        model: Any = deepcopy(given)
        if changes:
            model._set_sgd(**changes)
        return model
    if not callable(given) or isinstance(given, nn.Module):
        return given
    with preserved_rng():
        seed_globals(derive_seed(seed, "model"))
        return given(**changes)


def _named(algorithms: Algorithms) -> dict[str, Algorithm]:
    """The algorithms by name: their class's, with the arguments that tell several of one class apart."""
    if isinstance(algorithms, Algorithm | str) or not algorithms:
        raise ValueError("Give `algorithms` as a list or a dict of one or more, as in [Local(), FedRep()].")
    if isinstance(algorithms, Mapping):
        return {str(name): algorithm for name, algorithm in algorithms.items()}
    named = {}
    for algorithm in algorithms:
        twins = [describe(own) for own in algorithms if type(own) is type(algorithm) and isinstance(own, Algorithm)]
        own = describe(algorithm) if twins else {}
        telling = {key: value for key, value in own.items() if any(twin.get(key) != value for twin in twins)}
        name = type(algorithm).__name__ + (f" ({describe_setting(telling)})" if telling else "")
        if name in named and twins:
            raise ValueError(f"`algorithms` has {name} twice. Remove one, or give a dict that names each.")
        named[name] = algorithm
    return named


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """The public values that are plain data, described."""
    public = {key: vars(own) if is_dataclass(own) else own for key, own in values.items() if not key.startswith("_")}
    plain = {key: own for key, own in public.items() if isinstance(own, int | float | str | tuple | list | dict | None)}
    return {key: describe(own) for key, own in plain.items() if key != "training"}


def _spec(value: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"class_path": f"{type(value).__module__}.{type(value).__qualname__}", "init_args": dict(arguments)}


def _described(value: Any) -> Any:
    """``value`` as it would stand in a config."""
    if not isinstance(value, Configured):
        return describe(value)
    return _spec(value, {name: _described(own) for name, own in value._arguments.items()})
