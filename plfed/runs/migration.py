"""Turns what an earlier release stored into today's settings. No other code asks which release wrote something.

A run, a study and an export each record the ``revision`` of the defaults that they began under, and keep it when they
are continued. To change a default, add a row to ``CHANGED``.
"""

import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from plfed.core.packing import pack, unpack
from plfed.data import FederatedDataModule
from plfed.site.store import fields
from plfed.site.visits import OPTIMIZERS, STEPS
from plfed.utils.configured import arguments_of, defaults_of, describe

REVISION = 2  # 0 is release 0.1.0, and 1 is release 0.2.0.


class Changed(NamedTuple):
    """A default that has changed.

    The ``setting`` is an argument of an algorithm, of the trainer, or of an object that either is given. For a model or
    a data module it is also an attribute, which is set before ``build`` or ``setup`` and must take effect there. Where
    users have no reason to choose the former behaviour, it is a private attribute of any of the three.
    """

    classes: str  # The names of those that have the setting, with spaces between them. Subclasses count.
    setting: str
    was: Any  # The former default, or the value that gives the former behaviour if the setting is new.
    now: Any
    revision: int  # The one that changed it.


CHANGED = (
    Changed("FederatedDataModule", "_matches_classes", was=False, now=True, revision=2),
    Changed("FEMNIST", "invert", was=False, now=True, revision=2),
    Changed("WordDataModule", "max_length", was=25, now=None, revision=2),
    Changed("ImageFolder", "_surveys_images", was=False, now=True, revision=2),
    Changed("HuggingFace", "_surveyed", was=32, now=None, revision=2),
    Changed("TorchvisionModel", "preprocess", was=False, now=True, revision=2),
    Changed("TransformersModel", "_default_length", was=512, now=10**9, revision=2),
    Changed("Privacy", "delta", was=1e-5, now=None, revision=2),
    Changed("SupervisedModel", "_reads_label_rows", was=False, now=True, revision=1),
    Changed("Table HuggingFace Sent140", "_rules", was=2, now=3, revision=2),
    Changed("SplitModel", "_watches_head", was=False, now=True, revision=2),
    Changed("SplitModel", "_follows_modes", was=False, now=True, revision=2),
    Changed("FedBN", "refresh_statistics", was=None, now=True, revision=2),
    Changed("Local", "everyone", was=None, now=True, revision=2),
    Changed("FedAMP", "lam", was=0.1, now=0.01, revision=2),
    Changed("PFedMac", "outer_rate", was=None, now=0.1, revision=2),
    Changed("PFedMac", "ridge", was=0.0, now=None, revision=2),
    Changed("ProxSkip L2SGD", "p", was=0.2, now=None, revision=2),
    Changed("Algorithm", "_adapts_unvisited", was=False, now=True, revision=2),
    Changed("Algorithm", "_refuses_idle_settings", was=False, now=True, revision=2),
    Changed("BuiltModel", "_regression_clip", was=None, now=2.0, revision=2),
    Changed("SupervisedModel", "_takes_body_settings", was=False, now=True, revision=2),
    Changed("AroundBody GaussianModel", "lr", was=0.05, now=None, revision=2),
    Changed("AroundBody GaussianModel", "momentum", was=0.0, now=None, revision=2),
    Changed("AroundBody GaussianModel", "weight_decay", was=0.0, now=None, revision=2),
)


class Migration:
    """Gives objects and configs the former defaults that one stored thing was made with.

    Only a setting that is at today's default is changed, and only if the stored one is absent or the former default.
    """

    def __init__(self, revision: int | None = None) -> None:
        self.revision = REVISION if revision is None else revision
        self._rows = [row for row in CHANGED if row.revision > self.revision]

    @property
    def is_due(self) -> bool:
        """Whether any default has changed since."""
        return bool(self._rows)

    @classmethod
    def of_run(cls, identity: Mapping[str, Any]) -> "Migration":
        return cls(identity.get("revision", int(identity.get("label_rows", False))))

    @classmethod
    def of_new_run(cls, folder: Path | None) -> "Migration":
        """A run that joins a stored study is trained as the others were, but is refused whatever any new run is."""
        for study in folder.absolute().parents if folder else ():
            with suppress(OSError, ValueError, KeyError, TypeError):  # There is none, or it is another program's.
                manifest = json.loads((study / "study.json").read_bytes())
                if folder and any(study / run["folder"] == folder.absolute() for run in manifest["runs"]):
                    migration = cls(revision_of_study(manifest))
                    migration._rows = [row for row in migration._rows if row.setting != "_refuses_idle_settings"]
                    return migration
        return cls()

    def arguments(self, value: Any, stored: Any, kind: str | None = None) -> Any:
        """``value``, or a twin with the former defaults. ``stored`` is its description; ``kind`` renames its class."""
        own = arguments_of(value)
        if own is None or not isinstance(stored, dict) or (stored.get("class") != type(value).__name__ and not kind):
            return value
        changes = {name: new for name in own if (new := self.arguments(own[name], stored.get(name))) is not own[name]}
        passed_on = defaults_of(type(value)) if inspect.getfullargspec(type(value)).varkw else {}
        changes |= self._kept([kind] if kind else _names(type(value)), passed_on | own, stored)
        if not changes:
            return value
        return replace(value, **changes) if is_dataclass(value) else type(value)(**own | changes)  # type: ignore[type-var]

    def attributes(self, value: Any, stored: Any = None) -> None:
        """Give a model, data module or algorithm the former defaults in place, and undo any from another run."""
        earlier = vars(value).pop("_own_settings", {})
        own = {row.setting: getattr(value, row.setting) for row in self._rows if hasattr(value, row.setting)} | earlier
        kept = self._kept(_names(type(value)), own, stored if isinstance(stored, dict) else {})
        for name, setting in (earlier | kept).items():
            setattr(value, name, setting)
        if kept:
            value._own_settings = {name: own[name] for name in kept}
        if isinstance(value, FederatedDataModule) and earlier.keys() != kept.keys():
            value._forget_setup()

    def config(self, config: dict[str, Any], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """``config`` with the former defaults of the ``stored`` config, or else with those that objects were given."""
        stored = stored or {}
        config = {group: self._spec(spec, stored.get(group)) for group, spec in config.items()}
        trainer = self._group(["FederatedTrainer"], config["trainer"], stored.get("trainer") or {})
        return config | {"trainer": trainer}

    def config_text(self, text: str) -> str:
        """As :meth:`config`, for the text of ``config.yaml``."""
        config = yaml.safe_load(text) if self.is_due and not text.startswith("#") else None
        if config is None or (kept := self.config(config)) == config:
            return text
        return yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)

    def _spec(self, spec: Any, stored: Any) -> Any:
        if not isinstance(spec, dict) or not spec.get("init_args"):
            return spec
        path, stored = spec["class_path"], stored if isinstance(stored, dict) else {}
        if stored.get("class_path", path) != path:
            return spec
        names = _names(pkgutil.resolve_name(path)) if path.startswith("plfed.") else []
        return spec | {"init_args": self._group(names, spec["init_args"], stored.get("init_args") or {})}

    def _group(self, names: Collection[str], own: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        inner = {name: self._spec(value, stored.get(name)) for name, value in own.items()}
        return inner | self._kept(names, own, stored)

    def _kept(self, names: Collection[str], own: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for row in list(self._rows):
            if row.setting in own and set(row.classes.split()) & set(names):
                if stored.get(row.setting, row.was) != row.was:
                    self._rows.remove(row)  # The user chose a value, so the former default never applied.
                elif describe(own[row.setting]) == row.now:
                    kept[row.setting] = row.was
        return kept


def _names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


def migrate_identity(saved: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's description, with every part that today's description of ``settings`` has."""
    saved = completed(saved, settings)
    return saved | {
        "fixed": {"privacy": None, "compression": None} | saved["fixed"],
        "advisory": {"deterministic": False, "clients_per_round": None, "ranks_per_client": 1} | saved["advisory"],
    }


def completed(saved: Any, value: Any) -> Any:
    """``saved``, a description of ``value`` that an earlier release wrote, as this one would have written it.

    An argument that it lacks had its default. What it knows by type alone cannot be compared, and is taken to agree.
    """
    if isinstance(saved, str) and not isinstance(value, str) and saved == type(value).__name__:
        return describe(value)
    if isinstance(saved, list) and isinstance(value, tuple | list) and len(saved) == len(value):
        return list(map(completed, saved, value))
    if not isinstance(saved, dict):
        return saved
    if (arguments := arguments_of(value)) is not None and saved.get("class") == type(value).__name__:
        names = set(_names(type(value)))
        former = {row.setting: row.was for row in reversed(CHANGED) if names & set(row.classes.split())}
        defaults = {name: own for name, own in (defaults_of(type(value)) | former).items() if name in arguments}
        return describe(defaults) | completed(saved, arguments)
    if isinstance(value, Mapping):
        return {key: completed(item, value[key]) if key in value else item for key, item in saved.items()}
    return saved


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """A run's summary, without an ε if its noise followed the seed."""
    public = summary.get("noise", "public") == "public"
    return {key: value for key, value in summary.items() if not (public and key == "epsilon")}


def migrate_record(record: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 kept a client's count of steps among its optimizers' state."""
    if OPTIMIZERS not in record or fields(record, STEPS):
        return record
    kept = unpack(record, OPTIMIZERS).items()
    counts = {key.removesuffix(":progress"): own["step"] for key, own in kept if "step" in own and "changes" in own}
    return record | {STEPS + slot: torch.tensor(count) for slot, count in counts.items()}


def migrate_server(state: dict[str, Any]) -> None:
    """Format 1 kept the optimizers alone of the client that holds the pooled data."""
    if "pooled_optimizers" in state:
        state["pooled_record"] = migrate_record(pack(state.pop("pooled_optimizers"), OPTIMIZERS))


def migrate_study(manifest: dict[str, Any]) -> dict[str, Any]:
    """A study's manifest as today's format has it.

    Format 1 has one metric, and chose by its pooled score. Formats 1 and 2 have one cell, and their grids chose by the
    mean over seeds.
    """
    version = manifest["format_version"]
    if version == 1:
        manifest = manifest | {"metrics": [manifest["metric"]] if manifest["metric"] else [], "select": "last"}
    later: dict[str, Any] = {"mode": None, "baseline": None, "target": None, "vary": {}}
    return later | {"pooled": version == 1, "per_seed": version > 2} | manifest


def migrate_paths(text: str) -> str:
    """The config of a study of Python objects, which names each class by its file, with plfed's files of today."""

    def moved(match: re.Match[str]) -> str:
        kind = getattr(sys.modules.get(match[1], sys.modules["plfed"]), match[2], None)
        return match[0] if kind is None else f"{kind.__module__}.{match[2]}"

    return re.sub(r"(?<=class_path: )(plfed\.\w+)\.[\w.]+\.(\w+)", moved, text)


def revision_of_study(manifest: Mapping[str, Any]) -> int:
    """The revision that a study began under. Without a manifest it is new."""
    return manifest.get("revision", {1: 0, 2: 1}.get(manifest.get("format_version", 0), REVISION))


def migrate_export(manifest: dict[str, Any], preprocessing: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An export's two files as today's format has them.

    Format 1 does not describe the task or the reader. Both follow from the model's arguments and the rule.
    """
    manifest = {"revision": 1} | manifest
    if manifest["format_version"] > 1:
        return manifest, preprocessing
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
        reader = {"kind": "table", "lacks_format": True}
    elif vocabulary:
        tokenizer = preprocessing.get("tokenizer")
        reader = {"kind": "characters"} if tokenizer is None else {"kind": "words", "tokenizer": tokenizer}
    else:
        dtype = "uint8" if "normalize" in preprocessing else "int64" if info["vocab_size"] else "float32"
        reader = {"kind": "arrays", "shape": shape, "dtype": dtype}
    made = {"info": info, "from_config": "init_args" in manifest["model"], "seed": 0}
    made["model"] = {"init_args": {}} | manifest["model"]
    return manifest | made | dict.fromkeys(("output", "base", "layers")), preprocessing | {"reader": reader}
