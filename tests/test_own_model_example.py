import runpy
from pathlib import Path


def test_the_example_beats_predicting_zero_by_far():
    # Targets have a standard deviation of about 0.85, so predicting zero errs by more than 0.5 on average.
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/own_model.py"))
    assert example["main"]() < 0.25
