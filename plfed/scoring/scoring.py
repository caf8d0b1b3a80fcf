"""Scores every client's personal model, and the global one, without changing any weights."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.core.weights import Weights, rows_equal
from plfed.metrics.outputs import OutputFormat
from plfed.scoring.accumulation import Column, Scores, ScoreTable, named_metrics
from plfed.scoring.client_models import ClientModels
from plfed.scoring.configured_metrics import ConfiguredMetrics
from plfed.scoring.epochs import Epochs, Step
from plfed.scoring.members import join_members
from plfed.scoring.output_formats import Probe, probe_step
from plfed.scoring.stacked_steps import FEWEST_WORTH_STACKING, clients_at_once, joined, stacked_steps
from plfed.site.inference import extract_features
from plfed.site.visits import split_into_cohorts
from plfed.training.loader import Samples, TensorSamples
from plfed.training.module.heads import run_head
from plfed.training.module.rules import RuledWeights, predicting_by, rule_of
from plfed.training.runtime import Runtime
from plfed.training.selection import LARGEST_COHORT
from plfed.utils.devices import HOST
from plfed.utils.internals import tree_map, tree_map_only
from plfed.utils.seeding import derive_seed

__all__ = ["Scores", "score"]

log = logging.getLogger("plfed")


@dataclass
class _History:
    """What earlier scorings of a run have found out, and have told the user."""

    stacks: bool = True
    said: set[Any] = field(default_factory=set)
    directions: dict[str, bool | None] = field(default_factory=dict)


_HISTORIES: WeakKeyDictionary[Runtime, _History] = WeakKeyDictionary()


def score(models: ClientModels, split: str, label: str | None = None, keep: bool = False) -> Scores:
    """Score the benign clients that have ``split`` data, under names that start with ``label``.

    With ``keep``, what that changes in a client's module lasts, as it does in Lightning's validation during a fit.
    """
    simulation = models.simulation
    datasets, ids = getattr(simulation.clients, split), models.ids
    corrupt = simulation.site.attackers.clients if simulation.site.attackers else ()
    sizes = np.array([0 if c in corrupt else len(datasets.get(name, ())) for c, name in enumerate(ids)])
    count, prefix = int(np.count_nonzero(sizes)), label or split
    members, passes = models.members, {}
    for member, own in members.items():
        if (held := sizes * np.sign(own.simulation.sizes) if member else sizes).any() or not member:
            passes[member] = _passes(own, split, held, count, keep)
    kinds = [kind for kind in ("personal", "global") if passes and all(kind in own for own in passes.values())]
    columns = {kind: join_members([own[kind].result for own in passes.values()]) for kind in kinds}
    named = {f"{prefix}/{kind}/{name}": own for kind, found in columns.items() for name, own in found.items()}
    scores = Scores.of(named, ids, np.flatnonzero(sizes))
    models.check_for_divergence(scores.overall)
    for member, done in passes.items():
        for name, column in done["personal"].result[0].items() if member else ():
            scores.overall |= column.summary(f"{prefix}/member_{member}/{name}")
        if keep:
            visits = members[member].simulation.site.visits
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


def history_of(runtime: Runtime) -> _History:
    return _HISTORIES.setdefault(runtime, _History())


def directions_seen(simulation: Simulation) -> dict[str, bool | None]:
    """Whether higher is better, for each score so far. A metric that a step logs declares that only then."""
    found = (history_of(own.runtime).directions for own in simulation.each)
    return {name: higher for own in found for name, higher in own.items()}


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
        result: Every rank's scores, and what it takes to pool them with another member's.
        is_shared: Whether every client's model was the ``shared`` one.
    """

    def __init__(
        self, models: ClientModels, split: str, kind: str, count: int, shared: Weights | None, keep: bool
    ) -> None:
        self._kind, self._keep = kind, keep
        self._models, self._simulation, self._runtime = models, models.simulation, models.simulation.runtime
        self._split, self._count, self._shared = split, count, shared
        self._step = "validation_step" if split == "val" else "test_step"
        self._history, model = history_of(self._runtime), self._runtime.model
        self._table, self._exits = ScoreTable(pools={} if self._simulation.member else None), ExitStack()
        self._epochs = Epochs(model, self._step, self._table, alone=count == 1)
        self._metrics = ConfiguredMetrics(named_metrics(model.module.configure_metrics()), self._table, model.device)
        self._probe: Probe | None = None
        self._example: tuple[Any, Any] | None = None  # Where the step cannot run on training samples.
        self.cohorts: list[list[int]] = []
        self.is_shared = shared is not None

    def run(self, cohorts: Iterable[tuple[list[int], Weights]]) -> None:
        """Score this rank's ``cohorts``, whose weights are a row a client or one model, into ``result``."""
        ranks, model = self._simulation.ranks, self._runtime.model

        def work() -> None:
            if not self._epochs.is_custom:
                self._start_reading(None)
            for members, weights in cohorts:
                self._simulation.site.interruption.check()
                self._score_cohort(members, weights)

        with self._exits:
            self._exits.enter_context(self._epochs.running())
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
        columns = self._table.columns(ranks, self._count == 1)
        self._history.directions |= {name: column.higher for name, column in columns.items()}
        if ranks.rank == 0:
            self._report(columns)
        self.result = columns, self._table.pools or {}

    def _start_reading(self, example: tuple[Any, Any] | None) -> None:
        """Find out what the outputs mean. A step of the user's own is tried only once it has returned one."""
        if self._metrics.is_reading:
            return
        with self._epochs.paused():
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
        sample_bytes = self._probe.sample_bytes if plain and self._probe else None
        is_light = sample_bytes is not None and self._is_worth_stacking(samples, sample_bytes)
        has_frozen_body = not (body := weights.part.resolve("body")) and bool(body.names)
        features = runtime.frozen_features(samples, self._step) if plain else None
        if (
            plain
            and features is None
            and (has_frozen_body or not is_light)
            and self._runtime.selector.shares_batches(self._step)
        ):
            rows = weights if weights.params.dim() > 1 else weights.map(lambda t: t.expand(len(members), *t.shape))
            features = extract_features(runtime, rows, samples)
        if features is not None:
            samples, step = features, self._head_step
            sample_bytes = 4 * sum(column[0].nbytes for column in features.columns)
            is_light = self._is_worth_stacking(samples, sample_bytes)
        if not (is_light and sample_bytes and self._score_stacked(members, weights, samples, step, sample_bytes)):
            for row, client in enumerate(members):
                with (
                    self._models.module_of(client, self._kind, self._split, self._keep),
                    predicting_by(rule_of(weights, row), runtime.model.module),
                ):
                    self._score_client(
                        client, weights[row] if weights.params.dim() > 1 else weights, samples, row, step
                    )
        self._metrics.end_cohort()
        self._table.flush()
        runtime.model.context.on_log = None  # The next cohort's models may be fine-tuned, which logs as training does.

    def _head_step(self, batch: Any, index: int) -> dict[str, Any]:
        module = self._runtime.model.module
        output = run_head(module, batch[0])
        return {"loss": module.loss(output, batch[1]), "output": output, "target": batch[1]}

    def _is_worth_stacking(self, samples: Samples, sample_bytes: int) -> bool:
        """Stacking saves the cost of calls, which counts only beside batches that are little work."""
        runtime, count = self._runtime, len(samples.sizes)
        if not (self._history.stacks and isinstance(samples, TensorSamples) and count > 1):
            return False
        size = min(sum(samples.sizes) // count, runtime.loader.data.eval_batch_size)
        return clients_at_once(runtime, size, sample_bytes) >= FEWEST_WORTH_STACKING

    def _score_stacked(self, members: list[int], weights: Weights, samples: Any, step: Step, sample_bytes: int) -> bool:
        try:
            with warnings.catch_warnings(), self._runtime.model.carrying(shared=True):
                warnings.filterwarnings("ignore", "There is a performance drop")
                batches = stacked_steps(self._runtime, weights, samples, step, sample_bytes)
        except Exception as error:  # One at a time, the step either works or reports its own fault.
            log.debug("Clients are scored one at a time, as the step fails when stacked: %s", error)
            self._history.stacks = False
            return False
        by_client = defaultdict(list)
        for batch in batches:
            clients, output = [members[row] for row in batch.rows], self._cast(batch.output)
            for name, reduction, weight, values in batch.logged:
                self._table.add(name, clients, values, reduction, weight)
            self._metrics.add(clients, joined(output), joined(batch.target))
            for row, client in enumerate(clients if self._metrics.others else ()):
                by_client[client].append(tree_map(lambda leaf: leaf[row], (output, batch.target)))  # noqa: B023
        for client, predictions in by_client.items():
            for prediction in predictions:
                self._metrics.update_others(*prediction)
            self._metrics.end_client(client)
        return True

    def _score_client(self, client: int, weights: Weights, samples: Samples, row: int, step: Step) -> None:
        self._models.begin_client(self._models.ids[client], self._step)
        for output, target in self._epochs.run(client, weights, partial(self._batches, samples, row), step):
            self._start_reading((output, target))
            self._metrics.add([client], output := self._cast(output), target)
            self._metrics.update_others(output, target)
        self._metrics.end_client(client)

    def _batches(self, samples: Samples, row: int) -> Iterator[tuple[int, Any]]:
        arrange = self._runtime.selector.loop.arrange
        for size, data in samples.in_order(slice(row, row + 1), self._runtime.loader.data.eval_batch_size):
            yield size, data if samples.holds_features else arrange(data)

    def _cast(self, output: Any) -> Any:
        cast = self._runtime.loader.cast
        return cast(output) if isinstance(output, Tensor) else tree_map_only(Tensor, cast, output)

    def _report(self, columns: dict[str, Column]) -> None:
        """Say, once a run, what has been left out."""
        undefined = [f"{name} for {column.undefined}" for name, column in columns.items() if column.undefined]
        notes = {
            ("undefined", self._split): undefined
            and f"Some {self._split} scores are undefined, as when a client lacks a class: {_listed(undefined)} of "
            f"{self._count} clients. They are left out of the mean and the worst tenth, and counted in "
            "`<score>_undefined`.",
            "skipped": self._table.skipped
            and f"The result of {_listed(sorted(self._table.skipped))} is not a number, as with a curve, so it is not "
            "reported. Compute it from `trainer.predict`, or in an epoch-end hook.",
            "averaged": self._table.averaged
            and f"{_listed(sorted(self._table.averaged))} is logged as a value for each batch, so it is averaged over "
            "batches, as in Lightning. Log the metric object itself to have it computed once over all samples.",
            "unreadable": self._metrics.unreadable
            and f"There is no {_listed(self._metrics.unreadable)}, since the output and the target are not scores for "
            "classes and their labels. Set the module's `output_kind`, return `output` and `target` from `test_step`, "
            "or choose other metrics in `configure_metrics`.",
        }
        for key, note in notes.items():
            if note and key not in self._history.said:
                self._history.said.add(key)
                warnings.warn(str(note), stacklevel=1)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
