"""One run from its settings to its test scores, as ``fit`` and ``compare`` both do it."""

from pathlib import Path

from plfed.cli.settings import Parts
from plfed.study.holdings import write_class_counts


def fit_and_test(parts: Parts, ckpt_path: str | Path | None) -> dict[str, float]:
    model, datamodule, algorithm, trainer = parts
    scores = trainer.fit(model, datamodule, algorithm, ckpt_path)
    if datamodule.clients.test:
        scores |= trainer.test(verbose=False)
    if trainer.is_global_zero and trainer.run_dir is not None:
        write_class_counts(datamodule, trainer.run_dir)
    return scores
