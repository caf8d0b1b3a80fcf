"""Scores every client's personal model, and the global one, without changing any weights."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from plfed.backends.simulation import Simulation
from plfed.core.weights import Weights, rows_equal
from plfed.metrics.outputs import OutputFormat
from plfed.scoring.accumulation import Column, Scores, ScoreTable, named_metrics
from plfed.scoring.client_models import ClientModels
from plfed.scoring.epochs import Epochs, Step, read_logged, score_name
from plfed.scoring.metrics import ConfiguredMetrics, score_members
from plfed.scoring.output_formats import Probe, probe_step
from plfed.site.inference import extract_features
from plfed.site.visits import split_into_cohorts
from plfed.training.executors import stacked
from plfed.training.loader import Samples, TensorSamples
from plfed.training.module.heads import run_head
from plfed.training.module.rules import RuledWeights, predicting_by, rule_of
from plfed.training.runtime import Runtime
from plfed.training.selection import LARGEST_COHORT
from plfed.utils.devices import HOST, is_host, total_memory, upload
from plfed.utils.internals import tree_map, tree_map_only
from plfed.utils.seeding import derive_seed

log = logging.getLogger("plfed")

CACHE_BYTES = 16 * 2**20  # Of activations, for one stacked call on a CPU.
FEWEST_WORTH_STACKING = 4


def score(models: ClientModels, split: str, label: str | None = None, keep: bool = False) -> Scores:
    """Score the benign clients that have ``split`` data, under names that start with ``label``.

    With ``keep``, what that changes in a client's module lasts, as it does in Lightning's validation during a fit.
    """
    simulation, ids, prefix = models.simulation, models.ids, label or split
    datasets = getattr(simulation.clients, split)
    sizes = np.array([len(datasets.get(name, ())) for name in ids])
    if simulation.site.attackers:
        sizes[list(simulation.site.attackers.clients)] = 0
    count, passes = int(np.count_nonzero(sizes)), {}
    for member, own in models.members.items():
        if (held := sizes * np.sign(own.simulation.sizes) if member else sizes).any() or not member:
            passes[member] = _passes(own, split, held, count, keep)
    kinds = [kind for kind in ("personal", "global") if passes and all(kind in own for own in passes.values())]
    columns = {kind: _join_members([own[kind] for own in passes.values()]) for kind in kinds}
    named = {f"{prefix}/{kind}/{name}": own for kind, found in columns.items() for name, own in found.items()}
    scores = Scores(named, ids, np.flatnonzero(sizes))
    models.check_for_divergence(scores.overall)
    for member, done in passes.items():
        for name, column in done["personal"].columns.items() if member else ():
            scores.overall |= column.summary(f"{prefix}/member_{member}/{name}")
        if keep:
            visits = simulation.members.get(member, simulation).site.visits
            scored = [client for cohort in done["personal"].cohorts for client in cohort]
            visits.keep_scores(lambda client: scores.clients[ids[client]], scored if split == "val" else ())
            visits.commit_scoring()
    return scores


def _passes(models: ClientModels, split: str, sizes: np.ndarray, count: int, keep: bool) -> dict[str, "_Pass"]:
    """The finished passes of one module's personal models, and of its global one if that is whole."""
    simulation, shared = models.simulation, models.simulation.global_model
    shared = None if shared is None or ~shared.part else shared
    with simulation.model.attached():
        if sizes[len(simulation.ids) :].any():
            _ = models.outside_model  # The ranks make it together.
        personal = overall = _Pass(models, split, "personal", count, shared, keep)
        personal.run(chain.from_iterable(map(models.cohorts, _blocks(simulation, sizes))))
        if shared is not None and not personal.is_shared:
            overall = _Pass(models, split, "global", count, shared, keep)
            overall.run((members, shared) for members in personal.cohorts)
    return {"personal": personal} | ({} if shared is None else {"global": overall})


def _join_members(members: Sequence["_Pass"]) -> dict[str, Column]:
    """Each score over all clients that have it. A computed one is pooled only if each of their members has its pool."""
    if len(members) == 1:
        return members[0].columns
    table, joined = ScoreTable(), {}
    for name in dict.fromkeys(name for own in members for name in own.table.pools or ()):
        having = [own for own in members if any(f"{key}_".startswith(f"{name}_") for key in own.columns)]
        pools = [own.table.pools[name] for own in having if own.table.pools and name in own.table.pools]
        if len(pools) == len(having) and len({type(metric) for metric, _ in pools}) == 1:
            table.add_result(name, None, score_members(pools))
    for name in dict.fromkeys(name for own in members for name in own.columns):
        columns = [own.columns[name] for own in members if name in own.columns]
        joined[name] = Column.join(columns, table.pooled.get(name))
    return joined


def _blocks(simulation: Simulation, sizes: np.ndarray) -> list[list[int]]:
    """The clients in blocks of a cohort for each rank, with like ``sizes`` together, since only those share a call."""
    order, budget = sizes.argsort(kind="stable"), simulation.options.cohort_memory
    clients = order[sizes[order] > 0].tolist()
    trained = [client for client in clients if client < len(simulation.ids)]
    first = next(split_into_cohorts(trained[-LARGEST_COHORT:], simulation.sizes, simulation.runtime, budget), [])
    if len(first) < FEWEST_WORTH_STACKING:
        return [clients]
    length = len(first) * simulation.ranks.size
    return [clients[start : start + length] for start in range(0, len(clients), length)]


class _Pass:
    """One kind of model on one split of ``count`` clients' data.

    Attributes:
        cohorts: The clients that this rank has scored.
        columns: Every rank's scores.
        is_shared: Whether every client's model was the ``shared`` one.
    """

    def __init__(
        self, models: ClientModels, split: str, kind: str, count: int, shared: Weights | None, keep: bool
    ) -> None:
        self._models, self._simulation, self._runtime = models, models.simulation, models.simulation.runtime
        self._split, self._kind, self._count, self._shared, self._keep = split, kind, count, shared, keep
        self._step, model = "validation_step" if split == "val" else "test_step", self._runtime.model
        self.table, self._exits = ScoreTable(pools={} if self._simulation.member else None), ExitStack()
        self._epochs = Epochs(model, self._step, self.table, alone=count == 1)
        self._metrics = ConfiguredMetrics(named_metrics(model.module.configure_metrics()), self.table, model.device)
        self._probe: Probe | None = None
        self._example: tuple[Any, Any] | None = None  # Where the step cannot run on training samples.
        self.cohorts: list[list[int]] = []
        self.is_shared = shared is not None

    def run(self, cohorts: Iterable[tuple[list[int], Weights]]) -> None:
        """Score this rank's ``cohorts``, whose weights are a row a client or one model, into ``columns``."""
        ranks, model = self._simulation.ranks, self._runtime.model

        def work() -> None:
            if not self._epochs.is_custom:
                self._start_reading(None)
            for members, weights in cohorts:
                self._simulation.site.interruption.check()
                self._score_cohort(members, weights)

        with self._exits:
            self._exits.callback(setattr, model.context, "on_log", None)
            self._exits.enter_context(self._epochs.borrowed.lent())
            self._simulation.site.interruption.on_each(work)
            shares = ranks.gather((self.is_shared, self._metrics.is_reading, self._example))
            shared, reading, examples = zip(*shares, strict=True)
            self.is_shared = all(shared)
            if any(reading):  # A rank that had no client must join in.
                self._start_reading(next(filter(None, examples), None))
                self._metrics.pool(ranks)
            model.context.stage = self._split
            model.seed(derive_seed(self._simulation.options.seed, model.rounds.current, self._step))
            as_pool = self._simulation.site.visits.scoring(None, self._kind, self._split, keep=self._keep)
            self._epochs.pool(ranks, self._shared if self.is_shared else None, as_pool)
        self.columns = self.table.columns(ranks, self._count == 1)
        self._runtime.directions |= {name: column.higher for name, column in self.columns.items()}
        if ranks.rank == 0:
            self._report()

    def _start_reading(self, example: tuple[Any, Any] | None) -> None:
        """Find out what the outputs mean. A step of the user's own is tried only once it has returned one."""
        if self._metrics.is_reading:
            return
        with self._epochs.borrowed.set_aside():
            self._probe = probe_step(self._runtime, self._step)
        if self._probe is not None:
            self._exits.enter_context(self._metrics.reading(self._probe.form, self._probe.example))
        elif example is not None:
            self._example = move_data_to_device(example, HOST)
            self._exits.enter_context(self._metrics.reading(OutputFormat.by_shapes(*example), example))

    def _score_cohort(self, members: list[int], weights: Weights) -> None:
        runtime, ids, ruled = self._runtime, self._models.ids, isinstance(weights, RuledWeights)
        datasets = getattr(self._simulation.clients, self._split)
        self.cohorts.append(members)
        if weights.params.dim() > 1 and self._shared is not None:
            is_shared = not ruled and rows_equal(weights[:1], self._shared) and rows_equal(weights, self._shared)
            weights, self.is_shared = weights[0] if is_shared else weights, self.is_shared and is_shared
        runtime.model.context.stage = self._split
        names = [ids[client] for client in members]
        samples = runtime.loader.to_score(self._split, names, [datasets[name] for name in names])
        step = getattr(runtime.model.module, self._step)
        plain = not (ruled or self._epochs.is_custom or samples.own_batches or runtime.model.keeps_state)
        room = self._stacking_room(samples, self._probe.sample_bytes) if plain and self._probe else 0
        has_frozen_body = not (body := weights.part.resolve("body")) and bool(body.names)
        features = runtime.frozen_features(samples, self._step) if plain else None
        if plain and features is None and (has_frozen_body or not room) and runtime.selector.shares_batches(self._step):
            rows = weights if weights.params.dim() > 1 else weights.map(lambda t: t.expand(len(members), *t.shape))
            features = extract_features(runtime, rows, samples)
        if features is not None:
            samples, step = features, self._head_step
            room = self._stacking_room(samples, 4 * sum(column[0].nbytes for column in features.columns))
        if not (room and self._score_stacked(members, weights, samples, step, room)):
            for row, client in enumerate(members):
                with self._models.module_of(client, self._kind, self._split, self._keep):
                    self._score_client(client, weights, samples, row, step)
        self._metrics.end_cohort()
        self.table.flush()
        runtime.model.context.on_log = None  # The next cohort's models may be fine-tuned, which logs as training does.

    def _head_step(self, batch: Any, index: int) -> dict[str, Any]:
        module = self._runtime.model.module
        output = run_head(module, batch[0])
        return {"loss": module.loss(output, batch[1]), "output": output, "target": batch[1]}

    def _stacking_room(self, samples: Samples, sample_bytes: int) -> int:
        """The samples that a stacked call takes; or 0, as saving calls counts only beside batches of little work."""
        runtime, device, count = self._runtime, self._runtime.model.device, len(samples.sizes)
        if not (runtime.stacks_scoring and isinstance(samples, TensorSamples) and count > 1):
            return 0
        room = (CACHE_BYTES if is_host(device) else total_memory(device) // 16) // max(sample_bytes, 1)
        size = min(sum(samples.sizes) // count, runtime.loader.data.eval_batch_size)
        return room if room >= FEWEST_WORTH_STACKING * size else 0

    def _score_stacked(self, members: list[int], weights: Weights, samples: Any, step: Step, room: int) -> bool:
        try:
            with warnings.catch_warnings(), self._runtime.model.carrying(shared=True):
                warnings.filterwarnings("ignore", "There is a performance drop")
                batches = list(_stacked_steps(self._runtime, weights, samples, step, room))
        except Exception as error:  # One at a time, the step either works or reports its own fault.
            log.debug("Clients are scored one at a time, as the step fails when stacked: %s", error)
            self._runtime.stacks_scoring = False
            return False
        by_client, cast = defaultdict(list), self._runtime.loader.cast
        for rows, output, target, logged in batches:
            clients, pair = [members[row] for row in rows], (tree_map_only(Tensor, cast, output), target)
            for (name, reduction, weight), values in logged:
                self.table.add(name, clients, values, reduction, weight)
            self._metrics.add(clients, *tree_map(lambda leaf: leaf.flatten(0, 1) if leaf.ndim > 1 else leaf, pair))
            for row, client in enumerate(clients if self._metrics.others else ()):
                by_client[client].append(tree_map(itemgetter(row), pair))
        for client, pairs in by_client.items():
            for pair in pairs:
                self._metrics.update_others(*pair)
            self._metrics.end_client(client)
        return True

    def _score_client(self, client: int, weights: Weights, samples: Samples, row: int, step: Step) -> None:
        own = weights[row] if weights.params.dim() > 1 else weights
        with predicting_by(rule_of(weights, row), self._runtime.model.module):
            self._models.begin_client(self._models.ids[client], self._step)
            for output, target in self._epochs.run(client, own, partial(self._batches, samples, row), step):
                self._start_reading((output, target))
                self._metrics.add([client], output := tree_map_only(Tensor, self._runtime.loader.cast, output), target)
                self._metrics.update_others(output, target)
            self._metrics.end_client(client)

    def _batches(self, samples: Samples, row: int) -> Iterator[tuple[int, Any]]:
        arrange = self._runtime.selector.loop.arrange
        for size, data in samples.in_order(slice(row, row + 1), self._runtime.loader.data.eval_batch_size):
            yield size, data if samples.holds_features else arrange(data)

    def _report(self) -> None:
        """Say, once a run, what has been left out."""
        undefined = [f"{name} for {column.undefined}" for name, column in self.columns.items() if column.undefined]
        notes = {
            ("undefined", self._split): undefined
            and f"Some {self._split} scores are undefined, as when a client lacks a class: {_listed(undefined)} of "
            f"{self._count} clients. They are left out of the mean and the worst tenth, and counted in "
            "`<score>_undefined`.",
            "skipped": self.table.skipped
            and f"The result of {_listed(sorted(self.table.skipped))} is not a number, as with a curve, so it is not "
            "reported. Compute it from `trainer.predict`, or in an epoch-end hook.",
            "averaged": self.table.averaged
            and f"{_listed(sorted(self.table.averaged))} is logged as a value for each batch, so it is averaged over "
            "batches, as in Lightning. Log the metric object itself to have it computed once over all samples.",
            "unreadable": self._metrics.unreadable
            and f"There is no {_listed(self._metrics.unreadable)}, since the output and the target are not scores for "
            "classes and their labels. Set the module's `output_kind`, return `output` and `target` from `test_step`, "
            "or choose other metrics in `configure_metrics`.",
        }
        for key, note in notes.items():
            if note and key not in self._runtime.warned:
                self._runtime.warned.add(key)
                warnings.warn(str(note), stacklevel=1)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def _stacked_steps(
    runtime: Runtime, weights: Weights, samples: TensorSamples, step: Step, room: int
) -> Iterator[tuple[list[int], Any, Any, list[Any]]]:
    """Runs ``step`` under ``vmap``, on clients' own batches of one size. It raises if it cannot, as for random numbers.

    Each call yields its rows, and their output, target and logged values, with a row a client. ``weights`` is a row for
    each client, or one model for all. A body that they all share is never repeated.
    """
    model, own, logged = runtime.model, {}, []
    if weights.params.dim() > 1:
        body = weights.select("body")
        shared = body.part.names if rows_equal(body[-1:], body[0]) and rows_equal(body, body[0]) else ()
        own, weights = {name: tensor for name, tensor in weights.named().items() if name not in shared}, weights[0]

    def note(name: str, value: Any, reduce_fx: Any = "mean", batch_size: int | None = None) -> None:
        if isinstance(value, Metric):
            raise RuntimeError("it logs a metric object")
        reduction, number = read_logged(name, value, reduce_fx)
        logged.append(((score_name(name), reduction, size if batch_size is None else batch_size), number[0]))

    def run_client(tensors: dict[str, Tensor], data: Any, index: int) -> Any:
        logged.clear()
        model.bind(tensors)
        returned = run(step, data, index)
        if returned["loss"].numel() == 1 and not any(key[0] == "loss" for key, _ in logged):
            note("loss", returned["loss"])
        return returned["output"], returned["target"], [number for _, number in logged]

    model.context.on_log = note
    with model.evaluating(weights) as run:
        for index, start, size, rows in _like_batches(samples.sizes, runtime.loader.data.eval_batch_size, room):
            together = rows[-1] - rows[0] == len(rows) - 1
            chosen = slice(rows[0], rows[-1] + 1) if together else upload(torch.tensor(rows), model.device)
            tensors, data = {name: tensor[chosen] for name, tensor in own.items()}, samples.stacked(rows, start, size)
            with stacked(model):
                output, target, numbers = torch.vmap(run_client)(tensors, data, index=index)
            yield rows, output, target, [(key, values) for (key, _), values in zip(logged, numbers, strict=True)]


def _like_batches(sizes: Sequence[int], most: int, room: int) -> Iterator[tuple[int, int, int, list[int]]]:
    """Each batch's index, first position and size, with clients that have such a batch: ``room`` samples in all."""
    remaining = list(range(len(sizes)))
    for index, start in enumerate(range(0, max(sizes), most)):
        by_size = defaultdict(list)
        for row in (remaining := [row for row in remaining if sizes[row] > start]):
            by_size[min(sizes[row] - start, most)].append(row)
        for size, rows in by_size.items():
            count = max(room // size, 1)
            yield from ((index, start, size, rows[first : first + count]) for first in range(0, len(rows), count))
