"""What plfed decides about devices, as far as that can be seen without one."""

import os
import re
from pathlib import Path

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

import plfed
from plfed.algorithms import FedAvg
from plfed.utils import devices
from tests.devices import scenarios
from tests.runs.federation import After, fit, summary, trainer


def test_one_module_names_the_kinds_of_device():
    root, named = Path(plfed.__file__).parent, re.compile(r"torch\.(cuda|mps|backends\.cudnn)|is_cuda|\"(cuda|mps)\"")
    found = [path.name for path in root.rglob("*.py") if named.search(path.read_text(encoding="utf-8"))]
    assert found == ["devices.py"]


def test_on_a_mac_auto_takes_the_cpu_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    devices._say_once.cache_clear()
    fabric = trainer(accelerator="auto", devices=4).fabric
    assert (fabric.device.type, fabric.world_size) == ("cpu", 4)
    assert trainer(accelerator="auto").fabric.device.type == "cpu"
    assert caplog.text.count("Using the CPU") == 1
    assert trainer(accelerator="mps").fabric.device.type == "mps"


@pytest.fixture
def flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("mode", [True, "warn"])
def test_deterministic_sets_lightnings_flags_and_is_recorded(flags, mode):
    seen = []
    look = After(1, lambda _: seen.append(torch.is_deterministic_algorithms_warn_only_enabled()))
    fit(FedAvg(), 1, deterministic=mode, callbacks=look)
    assert torch.are_deterministic_algorithms_enabled() and seen == [mode == "warn"]
    assert not torch.backends.cudnn.benchmark and os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert summary()["deterministic"] == mode
    with pytest.warns(UserWarning, match="other settings: .*deterministic"):
        fit(FedAvg(), 2, "run", "last", deterministic=False)
    assert not torch.are_deterministic_algorithms_enabled() and summary()["deterministic"] is False


def test_by_default_the_users_own_setting_stands(flags):
    torch.use_deterministic_algorithms(True)
    fit(FedAvg(), 1)
    assert summary()["deterministic"] is True and torch.backends.cudnn.benchmark
    with pytest.raises(ValueError, match="`deterministic` is 'yes'"):
        trainer(deterministic="yes")


@pytest.mark.parametrize(
    ("autocast_dtype", "backward_in_eval", "used"),
    [(None, False, True), (torch.float16, False, True), (torch.bfloat16, False, False), (None, True, False)],
)
def test_cudnn_is_avoided_where_it_is_wrong_whatever_else_is_set(autocast_dtype, backward_in_eval, used):
    cudnn = torch.backends.cudnn
    before, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        with devices.recurrent_kernels(torch.device("cuda"), autocast_dtype, backward_in_eval):
            assert cudnn.enabled == used and cudnn.conv.fp32_precision == "ieee"
        assert cudnn.enabled
    finally:
        cudnn.conv.fp32_precision = before


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_an_lstm_trains_in_16_bits_on_any_cpu(precision):
    found, expected = (scenarios.run("LSTM", precision=name).history[-1] for name in (precision, "32-true"))
    assert found["train/loss"] == pytest.approx(expected["train/loss"], rel=0.02)
