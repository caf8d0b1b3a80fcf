"""The base of every data source: datasets by client and split."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from plfed.data.clients import Clients, Collate, Datasets, Split, first_tensor, only, outside_sites, split_batch, take
from plfed.data.info import DataInfo
from plfed.data.inputs import Inputs, PixelRange, read_inputs
from plfed.data.io.files import CURRENT_RULES, FIRST_RULES, natural_key
from plfed.data.samples.contents import fingerprint
from plfed.data.samples.labels import TargetReader, TrainingTargets, match_classes
from plfed.data.samples.loaders import LOADER_METHODS, Batching, adopt_loaders, is_own, loaders_of
from plfed.data.splits import GroupsOf, HoldOut, split_fold, split_validation
from plfed.data.transforms import Normalize
from plfed.utils.checks import check_count, check_optional_count, check_range
from plfed.utils.configured import Configured
from plfed.utils.seeding import numpy_generator, preserved_rng

Augment = Callable[[Tensor, torch.Generator], Tensor]


class FederatedDataModule(LightningDataModule, Configured):
    """Each client's training, validation and test data.

    Use :meth:`from_clients` for datasets that exist already, or subclass and implement :meth:`load_clients`.

    Args:
        batch_size: The samples in a training batch; ``None`` takes all of a client's.
        eval_batch_size: The samples in a batch that needs no gradient.
        val_fraction: The share of each client's training data to set aside for validation.
        new_clients: Clients to hold out of training, for ``adapt``: a number to draw at random, or a list of ids.
        stratify: Keep each client's class proportions in the validation and test samples that are set aside.
        folds: For cross-validation: join each client's training and test samples, and divide them into this many
            stratified folds.
        fold: The fold to test on, from 1.
        num_workers: The processes of each rank that read lazy datasets ahead. They change no result. The default is the
            most that a given ``DataLoader`` has, or 0.
        prefetch_factor: The batches that each worker reads ahead. The default is that loader's, or 2.

    Attributes:
        seed: The trainer's seed, set before :meth:`setup`. It governs the partition and the splits.
        clients: The datasets of the clients that train, after :meth:`setup`, in natural order of their ids.
        newcomers: The datasets of the clients that are held out of training, if any.
        augment: Random changes to a training batch's inputs, as ``augment(inputs, generator)``.
        transform: What is then done to the inputs of every batch, such as normalisation.
        collate_fn: Joins the samples of a dataset into a batch, as in a ``DataLoader``.
        class_names: The name of each class index, where the source knows them.
        num_classes: The number of classes, where it is known without reading the labels.
        window_gap: For samples that are overlapping windows, how many to drop between contiguous splits.
        raw_text: Whether texts are served as strings, for a model with its own tokenizer. See :meth:`keep_text`.
    """

    clients: Clients
    newcomers: Clients | None = None
    augment: Augment | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    collate_fn: Collate | None = None
    class_names: tuple[str, ...] | None = None
    num_classes: int | None = None
    window_gap: int | None = None
    raw_text = False
    site: str | None = None  # At a real site, the one client whose samples are used.
    _rules = CURRENT_RULES
    _has_rules = False  # Whether the source heeds the version of the reading rules, and keeps it in its state.
    _reopened = False
    _groups_of: GroupsOf = None
    _scored_groups: Mapping[tuple[str, str], Any] = {}  # Each sample's group, by split and client, for intervals.
    _matches_classes = True
    _loaders_workers = (0, 2)
    _pixel_range: tuple[float, float] | None = None
    _details: Mapping[str, Any] = {}  # The fields of `info` that the source knows and the samples do not show.

    def __init__(
        self,
        batch_size: int | None = 32,
        eval_batch_size: int = 128,
        val_fraction: float = 0.0,
        new_clients: int | list[str | int] = 0,
        stratify: bool = False,
        folds: int | None = None,
        fold: int = 1,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
    ) -> None:
        super().__init__()
        self.batch_size = check_optional_count("batch_size", batch_size)
        self.eval_batch_size = check_count("eval_batch_size", eval_batch_size)
        self.val_fraction = check_range("val_fraction", val_fraction, 0, 1)
        if isinstance(new_clients, list | tuple):
            self.new_clients: int | list[str] = [str(client) for client in new_clients]
        else:
            self.new_clients = check_count("new_clients", new_clients, 0)
        if check_count("fold", fold) > (1 if folds is None else check_count("folds", folds, 2)):
            raise ValueError(f"`fold` is {fold} and `folds` is {folds}. Set `folds`, and a `fold` from 1 to that.")
        self.stratify, self.folds, self.fold = stratify, folds, fold
        self.num_workers = None if num_workers is None else check_count("num_workers", num_workers, 0)
        self.prefetch_factor = check_optional_count("prefetch_factor", prefetch_factor)
        self.seed = 0
        self._batch_rule: Split = split_batch
        self._seed_in_use: int | None = None
        self._given: Clients | None = None
        self.batchings: Mapping[str, Batching] = {}
        self.scoring_batchings: Mapping[tuple[str, str], Batching] = {}
        self.datamodules: Mapping[str, Any] = {}

    @staticmethod
    def from_clients(
        train: Datasets,
        val: Datasets | None = None,
        test: Datasets | None = None,
        batch_size: int | None = 32,
        *,
        augment: Augment | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        collate_fn: Collate | None = None,
        num_classes: int | None = None,
        **options: Any,
    ) -> "FederatedDataModule":
        """Wrap map-style datasets or ``DataLoader`` objects by client id. ``options`` are the class's arguments.

        ``num_classes`` spares a model that builds itself from the data a pass over lazy datasets' labels.
        """
        data = FederatedDataModule(batch_size, **options)
        data.augment, data.transform, data.collate_fn = augment, transform, collate_fn
        data._given = adopt_loaders(data, Clients(train, {} if val is None else val, {} if test is None else test))
        data.eval_batch_size = options.get("eval_batch_size", data.eval_batch_size)
        data.num_classes = check_optional_count("num_classes", num_classes)
        return data

    @staticmethod
    def from_datamodules(datamodules: Mapping[str, Any], **options: Any) -> "FederatedDataModule":
        """Wrap a ``LightningDataModule`` for each client id. ``options`` are the arguments of the class."""
        if not isinstance(datamodules, Mapping) or not datamodules:
            raise ValueError("There are no clients. Give a dict from client id to LightningDataModule.")
        for client, own in datamodules.items():
            if not hasattr(own, "train_dataloader") or not any(is_own(own, name) for name in LOADER_METHODS):
                raise TypeError(f"Client {client!r} has a {type(own).__name__}, which has no `train_dataloader`.")
        data = FederatedDataModule(**options)
        data.datamodules = dict(datamodules)
        return data

    @property
    def workers(self) -> tuple[int, int]:
        """``num_workers`` and ``prefetch_factor`` as they apply."""
        count, ahead = self._loaders_workers
        return count if self.num_workers is None else self.num_workers, self.prefetch_factor or ahead

    @property
    def _all_clients(self) -> list[Clients]:
        return [self.clients] if self.newcomers is None else [self.clients, self.newcomers]

    def prepare_data(self) -> None:
        """Download or write what the clients' data is read from. Runs on one rank of each node."""
        for datamodule in self.datamodules.values():
            datamodule.prepare_data()

    def load_clients(self) -> Clients:
        """Read or make the clients' datasets. Runs on every rank, after ``prepare_data`` has run on one."""
        if self.datamodules:
            return loaders_of(self.datamodules, self.seed)
        if self._given is None:
            advice = "Use `FederatedDataModule.from_clients`, or implement `load_clients` in a subclass."
            raise NotImplementedError(f"{type(self).__name__} has no data. {advice}")
        return self._given

    def choose_newcomers(self, ids: list[str]) -> list[str]:
        """Those of the clients ``ids`` that are held out of training."""
        if isinstance(self.new_clients, int):
            drawn = numpy_generator(self.seed, "newcomers").permutation(len(ids))[: self.new_clients]
            return [ids[position] for position in drawn]
        if unknown := sorted(set(self.new_clients) - set(ids)):
            raise ValueError(f"`new_clients` names {unknown[:5]}, which are not clients. The ids begin {ids[:5]}.")
        return self.new_clients

    def fit_preprocessing(self) -> None:
        """Learn statistics or a vocabulary from ``self.clients.train``. Called when the splits are final."""

    def undeclared(self) -> dict[str, str]:
        """What was taken from the samples to prepare them, each with how to declare it instead. Privacy allows none."""
        own = type(self).fit_preprocessing.__module__.startswith("plfed.")
        return {} if own else {"what `fit_preprocessing` learns": "use public values, and let `undeclared` return {}"}

    def read_as_stored(self, state_dict: dict[str, Any]) -> None:
        """Prepare to read a stored run's own files as that run did. ``state_dict`` is the one in its checkpoint."""
        self._reopened = True
        rules = state_dict.get("rules", FIRST_RULES) if isinstance(state_dict, dict) else FIRST_RULES
        if self._has_rules and rules != self._rules:
            self._rules = rules
            self._forget_setup()

    def keep_text(self, raw: bool) -> None:
        """Serve texts as strings, or else as token ids. The trainer passes on the model's ``reads_text``."""
        if raw != self.raw_text:
            self.raw_text = raw
            self._forget_setup()

    def split_with(self, split: Split) -> None:
        """Tell inputs from targets by this rule. The trainer passes on the model's ``split_batch``."""
        if split != self._batch_rule:
            self._batch_rule = split
            vars(self).pop("info", None)

    def target_reader(self) -> TargetReader:
        """Gives the targets of any of these datasets."""
        return TargetReader(self.collate_fn, self._batch_rule)

    def setup(self, stage: str = "fit") -> None:
        """Load the clients, hold out newcomers and carve out validation data, unless done for the same seed."""
        if self._seed_in_use == self.seed:
            return
        self._forget_setup()
        if (loaded := self.load_clients()) is not self._given:
            loaded = adopt_loaders(self, loaded)
        if self._matches_classes and (matched := match_classes(loaded)):
            loaded, self.class_names = matched
        ids = sorted(loaded.train, key=natural_key)
        if self.site is not None and self.site not in ids:
            raise ValueError(f"The kit is for {self.site!r}, but the data's clients are {ids[:5]}. Match them.")
        ids = ids if self.site is None else [self.site]
        held = set(self.choose_newcomers(ids))
        if len(held) == len(ids):
            raise ValueError(f"`new_clients` holds out all {len(ids)} clients. Leave at least one to train.")
        self.clients = only(loaded, [client for client in ids if client not in held])
        if held:
            self.newcomers = only(loaded, [client for client in ids if client in held])
        own, read, groups = self.clients, self.target_reader(), self._groups_of
        outside = {client: loaded.test[client] for client in outside_sites(loaded)}
        if self.folds:
            if self.window_gap is not None:
                raise ValueError("`folds` would train on what comes after the test data in time or text. Leave it out.")
            own.train, own.test = split_fold(own, self.folds, self.fold, self.seed, read, groups)
            # Sites that only test give one fold too, so that no sample counts twice.
            outside = split_fold(Clients(outside), self.folds, self.fold, self.seed, read, None)[1]
        if self.val_fraction and not own.val:
            hold_out = HoldOut(self.val_fraction, self.seed, "val", self.window_gap, self.stratify)
            own.train, own.val = split_validation(own.train, hold_out, read, groups)
        own.test = {**own.test, **outside}
        self._seed_in_use = self.seed  # The hook may read `info`, which must not start the setup again.
        try:
            self.fit_preprocessing()
        finally:
            self._forget_setup()
        self._seed_in_use = self.seed

    def _forget_setup(self) -> None:
        self._seed_in_use = None
        for cached in ("info", "fingerprint"):
            vars(self).pop(cached, None)

    def _ensure_setup(self) -> None:
        """Run :meth:`setup`; a subclass's own, which may not be safe to repeat, only if it has never run."""
        if type(self).setup is FederatedDataModule.setup or not hasattr(self, "clients"):
            self.setup("fit")

    @cached_property
    def info(self) -> DataInfo:
        """The shape of the task, for models that build themselves. Test data is not touched."""
        self._ensure_setup()
        with preserved_rng():  # A lazy dataset may augment from the global generators.
            sample = next(iter(self.clients.train.values()))[0] if self.raw_text else None
            # A language model's sample has a text as its target, or is a text alone.
            if isinstance(sample[-1] if isinstance(sample, tuple | list) and sample else sample, str):
                return DataInfo((), num_targets=0)
            inputs, target = self._first_sample()
            if (tensor := first_tensor(inputs)) is not None and self.transform is not None:
                tensor = self.transform(tensor)
            shape = () if tensor is None else tuple(tensor.shape[1:])
            if not isinstance(target, Tensor):
                raise TypeError(f"A target is {target!r:.40}. Give class indices, or floats for regression.")
            known = len(self.class_names) if self.class_names else self.num_classes
            targets = TrainingTargets(self.clients.train.values(), self.target_reader(), target.shape[1:])
            info = DataInfo(shape, targets=targets, **self._details)
            if isinstance(self.transform, Normalize):
                info = replace(info, pixel_mean=self.transform.mean, pixel_std=self.transform.std)
            if known is None and target.is_floating_point():
                return replace(info, num_targets=target[0].numel())
            return replace(info, num_classes=known or self._count_classes(), class_names=self.class_names)

    def _first_sample(self) -> tuple[Any, Any]:
        return self._batch_rule(take(next(iter(self.clients.train.values())), [0], self.collate_fn))

    def _count_classes(self) -> int:
        read = self.target_reader()
        datasets = [own for group in self._all_clients for split in (group.train, group.val) for own in split.values()]
        return max(2, 1 + max(int(read(dataset).max()) for dataset in datasets if len(dataset)))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of who holds which training and validation samples. Test data is not touched."""
        self._ensure_setup()
        return fingerprint(self.clients.train, self.clients.val)

    def preprocessing(self) -> dict[str, Any]:
        """What turns raw input into the model's input, and its output into a class, in JSON's types."""
        described: dict[str, Any] = {}
        with suppress(TypeError):  # Batches that only the model's own steps can read, such as a detector's.
            described["input_shape"] = list(self.info.input_shape)
        if isinstance(self.transform, Normalize):
            described["normalize"] = self.transform.describe()
        elif self.transform is not None:
            described["transform"] = getattr(self.transform, "__qualname__", type(self.transform).__qualname__)
        if "input_shape" in described and self.info.class_names is not None:
            described["class_names"] = list(self.info.class_names)
        return described

    def read_inputs(self, path: str | Path) -> Inputs:
        """Read new raw input to predict on: a ``.npy`` file, an image, or a folder of either."""
        if (like := self._stored_input()) is None:
            raise TypeError(f"The inputs of {type(self).__name__} are not plain tensors. Override `read_inputs`.")
        white = self.transform.scale if isinstance(self.transform, Normalize) else 255
        return read_inputs(path, like, white, self._pixel_range)

    def describe_reader(self) -> dict[str, Any] | None:
        """What an export needs to do the work of :meth:`read_inputs`, or ``None`` if only this object's code can."""
        self._ensure_setup()
        return self._describe_reader() if self.read_inputs.__module__.startswith("plfed.") else None

    def _describe_reader(self) -> dict[str, Any] | None:
        if self.raw_text:
            return {"kind": "texts"}
        if (like := self._stored_input()) is None:
            return None
        dtype = str(like.dtype).removeprefix("torch.")
        return {"kind": "arrays", "shape": list(like.shape), "dtype": dtype, "pixel_range": self._pixel_range}

    @property
    def _reading_range(self) -> PixelRange:
        return "clip" if self._rules == FIRST_RULES else self._pixel_range

    def _stored_input(self) -> Tensor | None:
        """A sample's input before any transform, if it is a plain tensor."""
        self._ensure_setup()
        with preserved_rng(), suppress(TypeError):
            if self.collate_fn is None and isinstance(stored := self._first_sample()[0], Tensor):
                return stored[0]
        return None

    def diagnose(self, global_state: Mapping[str, Tensor]) -> dict[str, float]:
        """Figures to log each round that compare the server's tensors with a truth that the data knows."""
        return {}
