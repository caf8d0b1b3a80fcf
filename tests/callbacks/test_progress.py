import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress

import pytest

from plfed.algorithms import FedAvg
from plfed.callbacks import ProgressBar
from tests.runs.federation import fit

LINE = r"Round 3/3 +train/loss [\d.]+ +val/personal/accuracy [\d.]+ +0:00:00 left"


def read_all(descriptor):
    shown = b""
    with suppress(OSError):
        while piece := os.read(descriptor, 4096):
            shown += piece
    os.close(descriptor)
    return shown.decode()


def test_a_terminal_of_80_columns_shows_the_bar_the_scores_and_the_time_left(monkeypatch):
    screen, terminal = pytest.importorskip("pty").openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_all, screen)
        with open(terminal, "w", encoding="utf-8") as file, redirect_stderr(file):
            fit(FedAvg(), 3, enable_progress_bar=True)
    shown = reading.result()
    assert "━" in shown and re.search(LINE, shown)
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.


def test_a_log_file_gets_plain_lines_now_and_then(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    fit(FedAvg(), 3, callbacks=ProgressBar(log_every_n_seconds=1e6))
    shown = capsys.readouterr().err
    assert re.findall(r"Round (\d)/3", shown) == ["1", "3"] and re.search(LINE, shown) and "\x1b" not in shown


def test_the_closing_table_has_the_scores(capsys):
    scores = fit(FedAvg(), 1).test()
    figures = " +".join(f"{scores[f'test/personal/accuracy{end}']:.4f}" for end in ("", "_mean", "_std", "_worst10"))
    assert re.search(f"(?s)FedAvg after round 1.*test/personal/accuracy +{figures}", capsys.readouterr().out)
