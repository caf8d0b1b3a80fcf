import os
import sys
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities import rank_zero_only

# Test workers share the cores, and small tensors gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Keep run folders and caches out of the checkout and the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLFED_CACHE", str(tmp_path / ".cache"))


@pytest.fixture
def no_report(monkeypatch):
    """Spare ``plfed compare`` its figures, which take longer than a tiny study's training."""
    monkeypatch.setattr("plfed.cli.comparing.write_page", lambda _, page: page)


@pytest.fixture(autouse=True)
def leaves_the_process_as_it_was(monkeypatch):
    """Workers take files in no fixed order, so no test may pass its rank, import path or variables on to the next.

    Lightning keeps the rank in a global, and its loggers write nothing once a test has played a later rank.
    """
    monkeypatch.setattr(rank_zero_only, "rank", rank_zero_only.rank)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with mock.patch.dict(os.environ):
        yield
