"""One run from its settings to its test scores, as ``fit`` and ``compare`` both do it."""

from pathlib import Path

import yaml

from plfed.cli.settings import Parts, Settings


def fit_and_test(settings: Settings, parts: Parts, ckpt_path: str | Path | None) -> dict[str, float]:
    model, datamodule, algorithm, trainer = parts
    trainer._config = yaml.safe_dump(settings.config, sort_keys=False, allow_unicode=True)
    scores = trainer.fit(model, datamodule, algorithm, ckpt_path)
    if datamodule.clients.test:
        scores |= trainer.test(verbose=False)
    return scores
