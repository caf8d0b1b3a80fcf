"""The round loop."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from textwrap import shorten
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from plfed.callbacks import Callback, EarlyStopping, ModelCheckpoint, ProgressBar
from plfed.cluster.interruption import Interrupted, StopRequest
from plfed.core.messages import DivergenceError
from plfed.data import FederatedDataModule
from plfed.runs.checkpoint import Saver
from plfed.runs.run import Run, mean_of_last_rounds
from plfed.scoring.scoring import Scores, score

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer

log = logging.getLogger("plfed")


class FitLoop:
    """One call of ``fit``. ``config`` is the text of ``config.yaml``, where the command line knows it."""

    def __init__(self, trainer: FederatedTrainer, run: Run, loggers: Callback, config: str | None) -> None:
        self.trainer, self.run, self.folder, self.config = trainer, run, run.folder, config
        self.simulation, self.progress, self.ranks = run.simulation, run.progress, run.simulation.ranks.world
        self.server, self.validates = run.simulation.server, trainer.validates
        callbacks = _with_defaults(trainer, [w for own in self.simulation.each for w in own.model.hooks.watching])
        self.callbacks = _by_key([*callbacks, *([] if trainer.barebones else [loggers])])
        self.saver: Saver | None = None
        self.stop = StopRequest(self.ranks)
        self._validation: Scores | None = None

    def __call__(self) -> dict[str, float]:
        """Train to the end and return the final scores. A signal or a divergence saves the last complete round."""
        with self.stop:
            try:
                return self._fit()
            except Interrupted:
                resume = f"Continue with `--trainer.run_dir {self.trainer.run_dir} --ckpt_path last`."
                hint = resume if self.trainer.enable_checkpointing else "Checkpoints are switched off."
                self._say(f"Stopped after round {self.server.round}. {hint}")
            self.stop.leave()

    def _fit(self) -> dict[str, float]:
        """Callbacks are torn down before the job is requeued, as SLURM then ends it at once."""
        try:
            self._start()
            return self._train()
        except (DivergenceError, Interrupted):
            self.simulation.site.visits.store.roll_back()
            self._save()
            raise
        finally:
            self.simulation.close()
            self._call("teardown")

    def _train(self) -> dict[str, float]:
        if self.progress.unscored:
            self._finish_round()
        while self.server.round < self.trainer.max_rounds and not self.progress.stopped:
            self._call("on_round_start")
            self._train_round()
            self._finish_round()
        self._save()
        return self._finish()

    def _start(self) -> None:
        done = self.server.round
        if done > self.trainer.max_rounds:
            warnings.warn(f"The run is past `max_rounds` already, so its results are of round {done}.", stacklevel=1)
        if self.folder is not None:
            self._say(f"Run folder: {self.folder.path}{f', from round {done}' if done else ''}")
        for name, own in (self.simulation.members or {"": self.simulation}).items():
            choice, own.model.trainer.validates = own.runtime.selector.choice, self.validates
            self._say(f"Executor{name and f' of member {name}'}: {choice.executor.name}, as {choice.reason}.")
        if not self.simulation.members and (shared := self.simulation.model.shared):
            layout = self.simulation.model.layout
            sides = (", ".join(layout.layers_of(own)) or "none" for own in (shared, layout.slots.keys() - shared))
            self._say("Shared layers: {}. Never shared: {}.".format(*(shorten(own, 200) for own in sides)))
        if self.progress.stopped:
            self._say("A callback ended this run early, so it trains no further.")
        for note in self.simulation.plan(self.trainer.max_rounds):
            self._say(note)
        if (models := self.run.models()).outside:
            self._say(f"Only tested, with a new client's model: {', '.join(models.outside[:5])}.")
            with self.simulation.model.attached():
                _ = models.outside_model  # If there can be none, that is said before training.
        self._call("on_fit_start")
        for key in self.callbacks.keys() & self.run.callback_states.keys():
            self.callbacks[key].load_state_dict(self.run.callback_states[key])
        if self.folder is not None:
            self.saver = self.run.begin(self.config, done < self.trainer.max_rounds and not self.progress.stopped)

    def _train_round(self) -> None:
        history, start = self.progress.history, time.perf_counter()
        with self._interruptible():
            figures = self.server.run_round(history)
        history.append({"round": self.server.round, "seconds": time.perf_counter() - start, **figures})
        self.progress.unscored = True
        for client in self.server.diverged:
            self.progress.skipped.setdefault(client, []).append(self.server.round)
            message = f"In round {self.server.round}, the update of client {client!r} was not finite and was skipped."
            self._say(message, logging.WARNING)

    def _finish_round(self) -> None:
        progress, saver, every = self.progress, self.saver, self.trainer.checkpoint_every_n_rounds
        progress.history[-1] |= self._score_round()
        progress.unscored = False
        self._call("on_round_end", dict(progress.history[-1]))

        def record() -> tuple[bool, bool, int, bool]:
            if self.ranks.rank == 0 and self.folder is not None:
                self.folder.append_round(progress.history)
            return self.stop(), progress.stopped, progress.best_round or 0, bool(saver and saver.is_affordable)

        # A signal, or a callback's decision, on any one rank holds for all.
        signalled, stopped, best, affordable = zip(*self.ranks.on_each(record), strict=True)
        progress.stopped = any(stopped) or len(self.server.stopped) == len(self.simulation.ids)
        progress.best_round = max(best) or None
        if progress.stopped or self.server.round == self.trainer.max_rounds:
            self.run.models().end_training()
        if saver is not None and progress.best_round == self.server.round:
            self._keep(saver.hold)
        if any(signalled):
            raise Interrupted
        if affordable[0] if every is None else self.server.round % every == 0:
            self._save()

    def _score_round(self) -> dict[str, float]:
        trainer, simulation = self.trainer, self.simulation
        if self.server.suspect_losses(figures := self.progress.history[-1]):
            self.run.models().check_for_divergence(figures)
        scores, self._validation = self.server.channel_figures(), None
        if type(simulation.data).diagnose is not FederatedDataModule.diagnose:
            scores |= simulation.data.diagnose(trainer.global_state_dict())
        if self.validates and self.server.round % (trainer.check_val_every_n_rounds or 1) == 0:
            self._validation = self._score("val", keep=True)
            scores |= self._validation.overall
        if self.server.round > trainer.max_rounds - trainer.test_last_n_rounds:
            scores |= self._score("test").overall
        return scores

    def _finish(self) -> dict[str, float]:
        scores = self._validation or (self._score("val") if self.validates else Scores())
        scores.overall |= mean_of_last_rounds(self.progress.history, self.trainer.test_last_n_rounds)
        if (folder := self.folder) is not None:
            self.ranks.on_first(lambda: folder.update_results(*self.run.results(scores)))
        self.trainer.finished = True
        self._call("on_fit_end")
        for model in (own.model for own in self.simulation.each if "teardown" in own.model.hooks):
            with model.attached():
                model.hooks("teardown", "fit")
        if any(self.ranks.gather(self.stop())):
            raise Interrupted
        return scores.overall

    def _score(self, split: str, keep: bool = False) -> Scores:
        with self._interruptible():
            return score(self.run.models(), split, keep=keep)

    def _interruptible(self) -> AbstractContextManager[Any]:
        """Only the engine's own work is given up for a signal. A callback always runs to its end."""
        return patch.object(self.simulation.site.interruption, "should_stop", self.stop)

    def _save(self) -> None:
        if self.saver is not None and self.server.intact:
            self._keep(self.saver.save)
        elif self.saver is not None:
            self.saver.write_held()

    def _keep(self, how: Callable[..., None]) -> None:
        if self.trainer.enable_checkpointing and (self.server.round or not self.trainer.max_rounds):
            states = {key: state for key, callback in self.callbacks.items() if (state := callback.state_dict())}
            how(self.progress, states)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self.trainer, *arguments)

    def _say(self, message: str, level: int = logging.INFO) -> None:
        if self.trainer.is_global_zero and (level > logging.INFO or not self.trainer.barebones):
            log.log(level, "%s", message)


def _with_defaults(trainer: FederatedTrainer, of_lightning: Sequence[tuple[Any, Any]]) -> list[Callback]:
    given = list(trainer.callbacks)
    if sum(isinstance(callback, ModelCheckpoint) for callback in given) > trainer.enable_checkpointing:
        raise ValueError("A run keeps one best checkpoint. Give one ModelCheckpoint, with `enable_checkpointing` on.")
    for kind, own in of_lightning:
        if kind == "EarlyStopping":
            if (own.stopping_threshold, own.divergence_threshold) != (None, None):
                raise ValueError("EarlyStopping's thresholds cannot be used. Set `should_stop` in a plfed callback.")
            given.append(EarlyStopping(own.monitor, own.patience, abs(own.min_delta), own.mode))
        elif own.monitor and trainer.enable_checkpointing and not any(isinstance(c, ModelCheckpoint) for c in given):
            given.append(ModelCheckpoint(own.monitor, own.mode))
    wanted = {
        ModelCheckpoint: trainer.enable_checkpointing and trainer.validates,
        ProgressBar: trainer.enable_progress_bar,
    }
    return [*given, *(kind() for kind, on in wanted.items() if on and not any(isinstance(c, kind) for c in given))]


def _by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Each callback under the key of its state in a checkpoint, such as ``EarlyStopping:1``."""
    names = [type(callback).__name__ for callback in callbacks]
    return {f"{name}:{names[: index + 1].count(name)}": callbacks[index] for index, name in enumerate(names)}
