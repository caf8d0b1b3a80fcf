"""The host never waits for the device within a step, nor more often for a larger cohort."""

import pytest

from tests.devices import waits
from tests.devices.scenarios import WORKLOADS, on_device


@pytest.mark.parametrize("name", [*WORKLOADS, "FedEM", "FPFC"])
def test_waits_grow_with_neither_steps_nor_clients(name):
    found = on_device(waits.growth, name)
    assert found["round"] and found["steps"] == {} and found.get("clients", {}) == {}


def test_fedala_waits_only_to_learn_whether_a_clients_blend_has_settled():
    found = on_device(waits.growth, "FedALA")
    assert found["steps"] == {} and [place.split()[1] for place in found["clients"]] == ["learn_blend"]
