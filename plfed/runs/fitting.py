"""The round loop."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plfed.cluster.signals import StopRequest
from plfed.data import FederatedDataModule
from plfed.engine.faults import DivergenceError
from plfed.engine.scoring import Scores, score
from plfed.engine.simulation import Interrupted
from plfed.runs.results import mean_of_last_rounds
from plfed.runs.run import Run

if TYPE_CHECKING:
    from plfed.callbacks import Callback
    from plfed.trainer import FederatedTrainer

log = logging.getLogger("plfed")


class Fitting:
    """One call of ``fit``."""

    def __init__(self, trainer: FederatedTrainer, run: Run, callbacks: Sequence[Callback], config: str | None) -> None:
        assert run.folder is not None
        self.trainer, self.run, self.folder, self.config = trainer, run, run.folder, config
        self.simulation, self.progress, self.ranks = run.simulation, run.progress, run.simulation.ranks
        seen: Counter[str] = Counter()
        self.callbacks = {}
        for callback in callbacks:
            seen[name := type(callback).__name__] += 1
            self.callbacks[f"{name}:{seen[name]}"] = callback
        self._validation: Scores | None = None

    def __call__(self) -> dict[str, float]:
        """Train to the end and return the final scores. A signal or a divergence saves the last complete round."""
        try:
            self._start()
            with StopRequest(self.ranks) as stop:
                self.simulation.should_stop = stop
                try:
                    return self._train()
                except (Interrupted, DivergenceError) as error:
                    if self.simulation.intact:
                        self._save()
                    if isinstance(error, DivergenceError):
                        raise
                    if self.ranks.rank == 0:
                        log.info(
                            "Stopped after round %d. `--ckpt_path last` continues %s.",
                            self.simulation.round,
                            self.folder.path,
                        )
                    stop.leave()
        finally:
            self.simulation.should_stop = lambda: False
            self._call("teardown")

    def _train(self) -> dict[str, float]:
        if self.progress.unscored:
            self._finish_round()
        while self.simulation.round < self.trainer.max_rounds and not self.progress.stopped:
            self._call("on_round_start")
            self._train_round()
            self._finish_round()
        self._save()
        return self._finish()

    def _start(self) -> None:
        self._call("on_fit_start")
        for key in self.callbacks.keys() & self.run.callback_states.keys():
            self.callbacks[key].load_state_dict(self.run.callback_states[key])
        self.saver = self.run.begin(self.config)

    def _train_round(self) -> None:
        simulation, history = self.simulation, self.progress.history
        if history:
            simulation.schedule.advance(history[-1])
        start = time.perf_counter()
        figures = simulation.run_round()
        history.append({"round": simulation.round, "seconds": time.perf_counter() - start, **figures})
        self.progress.unscored = True
        for client in simulation.diverged:
            self.progress.skipped.setdefault(client, []).append(simulation.round)
            if self.ranks.rank == 0:
                log.warning(
                    "In round %d, the update of client %r was not finite and was skipped.", simulation.round, client
                )

    def _finish_round(self) -> None:
        trainer, simulation, history = self.trainer, self.simulation, self.progress.history
        scores, self._validation = {}, None
        if type(simulation.data).diagnose is not FederatedDataModule.diagnose:
            scores |= simulation.data.diagnose(trainer.global_state_dict())
        if trainer.validates and simulation.round % (trainer.check_val_every_n_rounds or 1) == 0:
            self._validation = score(simulation, "val")
            scores |= self._validation.overall
        if simulation.round > trainer.max_rounds - trainer.test_last_n_rounds:
            scores |= score(simulation, "test").overall
        history[-1] |= scores
        self.progress.unscored = False
        self._call("on_round_end", history[-1])

        def record() -> bool:
            self.folder.append_round(history)
            every = trainer.checkpoint_every_n_rounds
            return self.saver.is_affordable if every is None else simulation.round % every == 0

        if self.ranks.on_first(record) or self.progress.best_round == simulation.round:
            self._save()

    def _finish(self) -> dict[str, float]:
        scores = self._validation or (score(self.simulation, "val") if self.trainer.validates else Scores())
        scores.overall |= mean_of_last_rounds(self.progress.history, self.trainer.test_last_n_rounds)
        self.ranks.on_first(lambda: self.folder.write_results(*self.run.results(scores)))
        self.trainer.finished = True
        self._call("on_fit_end")
        return scores.overall

    def _save(self) -> None:
        if self.trainer.enable_checkpointing and self.simulation.round:
            states = {key: state for key, callback in self.callbacks.items() if (state := callback.state_dict())}
            self.saver.save(self.progress, states)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self.trainer, *arguments)
