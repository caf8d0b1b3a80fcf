"""Random bits are drawn on the host, so a private or compressed run is the same on every device."""

import sys

import pytest
import torch

from plfed.compression import QSGD, RandK, Sign, TopK
from plfed.privacy import ClientPrivacy, SamplePrivacy
from tests.devices import scenarios, simulated

pytest.importorskip("opacus")


def trained():
    adaptive = ClientPrivacy(noise_multiplier=1, adaptive_clipping=True, count_noise=1, noise_seed=0)
    runs = [
        ("lazy data", {"privacy": adaptive, "compression": TopK()}),
        ("lazy data", {"privacy": SamplePrivacy(noise_multiplier=1, noise_seed=0), "compression": QSGD()}),
        ("dense", {"privacy": SamplePrivacy(noise_multiplier=1, noise_seed=0), "compression": RandK()}),
        ("looped", {"compression": Sign()}),
    ]
    return [dict(scenarios.run(name, 2, precision="64-true", **options).client_state_dicts()) for name, options in runs]


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process for the device")
@pytest.mark.skipif(not simulated.AVAILABLE, reason="this torch cannot register a device from Python")
def test_a_second_device_gives_the_results_of_the_cpu():
    torch.testing.assert_close(scenarios.on_device(trained), trained(), rtol=0, atol=1e-9)
