"""``plfed export`` from a study, and ``plfed predict`` from an export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plfed.cli.configs import options_of
from plfed.export import load_export
from plfed.export.rows import write_rows
from plfed.study.folder import MANIFEST

_OF_A_RUN = ("--ckpt_path", "--model", "--data", "--algorithm")


def run_in_study(args: Sequence[str]) -> list[str]:
    """``args`` with a study and an algorithm's name replaced by the run at that algorithm's chosen setting."""
    args = ["--study", *args] if args and not args[0].startswith("-") else list(args)
    options = dict(options_of(args))
    configs = (name for name in ("--config", "-c") if name in options and _is_study(options[name]))
    if (given := "--study" if "--study" in options else next(configs, None)) is None:
        return args
    if not _is_study(options[given]):
        raise FileNotFoundError(
            f"{options[given]} is no study. Give the folder of `plfed compare`, or a run as --config."
        )
    from plfed.study.results import read_cells

    folder = Path(options[given]).expanduser()
    results, *others = read_cells(folder)
    if others:
        raise ValueError(f"{folder} has several cells. Give the folder of one of its runs as `--config`.")
    entries = {entry.name: entry for entry in results.entries}
    name = options.get("--algorithm", next(iter(entries)) if len(entries) == 1 else None)
    if name not in entries:
        raise ValueError(
            f"Say which algorithm of {folder} to export. `--algorithm` takes one of: {', '.join(entries)}."
        )
    runs, seed = entries[name].runs, options.get("--trainer.seed")
    if not (chosen := [run for run in runs if seed in (None, str(run.seed))]):
        seeds = f"Its seeds are {[run.seed for run in runs]}." if runs else "Repeat `plfed compare` to finish one."
        raise ValueError(
            f"{name} has no finished run{'' if seed is None else f' with seed {seed}'} in {folder}. {seeds}"
        )
    run, *other_folds = chosen[0].parts
    if other_folds:
        raise ValueError(
            f"{folder} is a cross-validation, so {name} has a model for each fold. Train one with `plfed fit` and "
            f"export that, or export a fold: `--config {run.folder} --ckpt_path {run.checkpoint}`."
        )
    rest = [piece for pair in options_of(args) if pair[0] not in (given, "--algorithm") for piece in pair]
    return ["--config", str(run.folder / "config.yaml"), "--ckpt_path", run.checkpoint, *rest]


def predict_from_export(
    folder: Path,
    inputs: Path | None,
    client: str | None,
    keep: Sequence[str],
    output: Path | None,
    input_format: dict[str, Any] | None,
    args: Sequence[str],
    trust_code: bool,
) -> None:
    """Predict with an export alone. Options that describe a run would have no effect, and are refused."""
    if unused := [name for name, _ in options_of(args) if name.partition(".")[0] in _OF_A_RUN]:
        raise ValueError(f"{unused[0]} is for a run, and `--export` needs none. `--input_format` describes the input.")
    if inputs is None:
        raise ValueError("An export holds no data to predict on. Give a file or a folder as `--input`.")
    rows = load_export(folder, trust_code=trust_code).predict(inputs, client, keep, output, input_format)
    if output is None:
        write_rows(rows, None)


def _is_study(path: str) -> bool:
    return "\n" not in path and len(path) < 250 and (Path(path).expanduser() / MANIFEST).is_file()
