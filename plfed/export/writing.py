"""What every format shares: whose models may leave a run, and a folder that holds one whole export."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.utils.data import Subset

from plfed import __version__
from plfed.backends.simulation import Simulation
from plfed.export.manifest import ADAPTERS, MANIFEST
from plfed.privacy.base import statement
from plfed.scoring.epochs import is_tensor_change
from plfed.site.inference import predict
from plfed.trainer import FederatedTrainer
from plfed.training.module.rules import PredictionRule, holds_samples
from plfed.training.module.snapshot import Changes, Snapshot, label
from plfed.training.module.storable import encode
from plfed.utils.atomic import Staging, is_inside, write_synced

_ASK = "To hand them out with it, set `--include_samples true`."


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
        if is_private and any(map(is_tensor_change, model.given.changes().items())):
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
            write_json(staging.path / index, finish(staging.path))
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
    for index, beside in ((MANIFEST, ["preprocessing.json"]), (ADAPTERS, ["config.json"])):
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


def write_json(path: Path, contents: Any) -> None:
    write_synced(path, (json.dumps(contents, indent=2, ensure_ascii=False) + "\n").encode())
