"""Describes a Python program's objects as configs, and makes each run's own objects from them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from torch import nn

from plfed.client import ClientModule
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.models.base import SupervisedModel
from plfed.site.preparation import check_arguments
from plfed.study.configs import Config, arguments_of, key_paths, with_setting
from plfed.study.folder import config_text, describe_setting
from plfed.study.running.training import Parts
from plfed.trainer import FederatedTrainer
from plfed.utils.configured import Configured, describe
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals

Model = ClientModule | Callable[..., ClientModule]

_OPTIMIZER_ATTRIBUTES = ("lr", "momentum", "weight_decay")
_DATA_ATTRIBUTES = ("batch_size", "val_fraction", "folds", "fold", "stratify", "new_clients")


class Objects:
    """The source of a study that was started from Python. The objects that it is given are never changed."""

    def __init__(
        self,
        model: Model,
        data: FederatedDataModule,
        algorithms: Sequence[Algorithm] | Mapping[str, Algorithm],
        trainer: Mapping[str, Any],
    ) -> None:
        if refused := sorted(trainer.keys() & {"run_dir", "barebones"}):
            raise ValueError(f"A study gives each run a folder in `output`. Remove `{refused[0]}`.")
        self._model, self._data, self._algorithms = model, data, _named(algorithms)
        bound = inspect.signature(FederatedTrainer).bind(**trainer)
        bound.apply_defaults()
        self._trainer = dict(bound.arguments)
        example = self._new_model({}, self._trainer["seed"])
        for algorithm in self._algorithms.values():
            check_arguments(example, data, algorithm)
        shared = {
            "python": {"layers": repr(example).splitlines(), "model": _plain(vars(example) | dict(example.hparams))},
            "model": _spec(example, self._model_options()),
            "data": _spec(data, {name: getattr(data, name) for name in _DATA_ATTRIBUTES}),
            "trainer": {name: _described(value) for name, value in self._trainer.items()},
        }
        self.entries = {name: shared | {"algorithm": _described(own)} for name, own in self._algorithms.items()}

    def configure(self, entry: str, setting: Mapping[str, Any]) -> Config:
        """An entry's config at a setting. Its objects are made once, for their constructors to check it."""
        known = {path.replace(".init_args", "") for path in key_paths(self.entries[entry])}
        for option in setting.keys() - known:
            if not option.startswith("model."):
                raise ValueError(f"There is no option {option} to set from Python.")
            if isinstance(self._model, ClientModule):
                raise ValueError(
                    f"{option} cannot be changed in a model that exists. Give its class, or a function that makes it."
                )
        config = with_setting(self.entries[entry], setting)
        self.instantiate(entry, config, None)
        return config

    def instantiate(self, entry: str, config: Config, run_dir: Path | None) -> Parts:
        base = self.entries[self._entry(entry)]
        options = _changed(self._trainer, base["trainer"], config["trainer"])
        options["run_dir"] = run_dir
        options["callbacks"] = deepcopy(options["callbacks"])
        trainer = FederatedTrainer(**options)
        trainer.config_text = config_text(config)
        ours, theirs = arguments_of(config, "model"), arguments_of(base, "model")
        model = self._new_model({k: v for k, v in ours.items() if k not in theirs or v != theirs[k]}, trainer.seed)
        data = copy(self._data)
        for name, value in arguments_of(config, "data").items():
            setattr(data, name, value)
        data._forget_setup()
        algorithm = _remade(self._algorithms[self._entry(entry)], base["algorithm"], config["algorithm"])
        return model, data, algorithm, trainer

    def complete(self, config: Config) -> Config:
        defaults = inspect.signature(FederatedTrainer).parameters
        return config | {"trainer": {name: own.default for name, own in defaults.items()} | config["trainer"]}

    def _entry(self, row: str) -> str:
        """The entry of a row, whose name may end in a privacy budget."""
        return row if row in self.entries else row.rpartition(" (")[0]

    def _model_options(self) -> dict[str, Any]:
        """What a setting may change: a function's plain arguments, or the optimizer's numbers of a ready model."""
        if not isinstance(self._model, ClientModule):
            return _plain({name: own.default for name, own in inspect.signature(self._model).parameters.items()})
        ready = type(self._model).configure_optimizers is SupervisedModel.configure_optimizers
        return {name: getattr(self._model, name) for name in _OPTIMIZER_ATTRIBUTES if ready}

    def _new_model(self, changes: Mapping[str, Any], seed: int) -> ClientModule:
        if isinstance(self._model, ClientModule):
            SupervisedModel(**changes)  # Checks the numbers.
            model = deepcopy(self._model)
            vars(model).update(changes)
            return model
        if not callable(self._model) or isinstance(self._model, nn.Module):
            return self._model  # type: ignore[return-value]  # The trainer's check says what a model must be.
        with preserved_rng():
            seed_globals(derive_seed(seed, "model"))
            return self._model(**changes)


def _named(algorithms: Sequence[Algorithm] | Mapping[str, Algorithm]) -> dict[str, Algorithm]:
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


def _changed(arguments: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """``arguments``, with what differs between two descriptions of them put in."""
    return {name: _remade(value, before[name], after.get(name, before[name])) for name, value in arguments.items()}


def _remade(value: Any, before: Any, after: Any) -> Any:
    if before == after:
        return value
    if isinstance(value, Configured) and isinstance(after, dict):
        return type(value)(**_changed(value._arguments, before["init_args"], after["init_args"]))
    return after
