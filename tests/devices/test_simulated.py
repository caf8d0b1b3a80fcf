"""plfed on a second device, which is as strict as a GPU."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from plfed import ClientModule, FederatedDataModule, models
from plfed.algorithms import Ditto, FedAvg, FedRep
from plfed.export import export_models
from plfed.testing.outcome import outcome_of
from plfed.testing.workloads import SHARDED
from plfed.utils import devices
from tests.cluster.forks import Job
from tests.devices import conformance, scenarios, simulated
from tests.devices.scenarios import on_device
from tests.runs.federation import Net, assert_same, federation, fit, outcome, summary


def strictness():
    here, waits = torch.arange(3.0).to(simulated.install()), simulated.waits
    for misuse in (lambda: here + torch.ones(3), here.numpy, lambda: here.normal_(generator=torch.Generator())):
        with pytest.raises((RuntimeError, TypeError), match="sim"):
            misuse()
    counts = {}
    for name, action in {
        "compute": lambda: (here * 2).sum(),
        "upload": lambda: devices.upload(torch.ones(3), here.device),
        "plain copy": lambda: torch.ones(3).to(here.device),
        "item": lambda: here.sum().item(),
        "nonzero": here.nonzero,
        "download": lambda: devices.download([here, here]),
    }.items():
        waits.clear()
        action()
        counts[name] = len(waits)
    late = here.to("cpu", non_blocking=True)
    early = late.clone()
    devices.synchronize(here.device)
    return counts, early, late


def test_the_device_is_as_strict_as_cuda():
    counts, early, late = on_device(strictness)
    assert counts == {"compute": 0, "upload": 0, "plain copy": 1, "item": 1, "nonzero": 1, "download": 1}
    assert early.isnan().all() and late.tolist() == [0, 1, 2]


def test_every_algorithm_equals_the_cpu():
    assert Job(conformance.equal_the_cpu, list(conformance.SUITES)).results() == [{}]


def test_the_conformance_suite_passes():
    on_device(conformance.conform, "FedPer")


def trained(name):
    fitted = scenarios.run(name, 2, rounds=1, precision="64-true")
    return dict(fitted.client_state_dicts()), fitted.test(verbose=False)


@pytest.mark.parametrize("name", ["lazy data", "kept Adam", "augmented images", "LSTM"])
def test_a_workload_equals_the_cpu(name):
    assert_same(on_device(trained, name), trained(name), 1e-6)


def spilling(rounds, run_dir, dropout=0.0, **options):
    data = federation(sizes=dict.fromkeys("abcde", 6))
    options |= {"state_memory": 0, "keep_optimizer_state": True, "check_val_every_n_rounds": None}
    return outcome(fit(Ditto(), rounds, run_dir, "last", Net(dropout=dropout), data, **options))


def resumed_with_dropout():
    spilling(1, "broken", 0.3)
    return spilling(2, "broken", 0.3), spilling(2, "whole", 0.3)


def test_a_resume_is_exact():
    assert_same(*on_device(resumed_with_dropout))
    assert summary("whole")["device"] == "sim"


def test_a_run_moves_between_the_cpu_and_the_device():
    spilling(1, "moved")
    on_device(spilling, 2, "moved")
    assert_same(spilling(3, "moved"), spilling(3, "whole"), 1e-10)


def deployed(folder):
    fitted = fit(FedRep(head_epochs=1), 1, None, None, Net(dropout=0), federation(False, {"a": 9, "b": 6}))
    export_models(fitted, folder)
    scores = fitted.adapt(Net(dropout=0), new := federation(False, {"x": 7}), verbose=False)
    files = {str(path.relative_to(folder)): load_file(path) for path in Path(folder).rglob("*.safetensors")}
    return files, scores, fitted.client_state_dict("x"), fitted.predict("x", new.clients.test["x"])


def test_exports_adaptation_and_predictions_equal_the_cpus():
    expected = deployed("cpu")
    assert len(expected[0]) >= 2
    assert_same(on_device(deployed, "device"), expected, 1e-10)


def on_two_ranks():
    sharded = SHARDED.fit(1, devices=2, ranks_per_client=2, shard="base", precision="64-true", barebones=True)
    return [spilling(1, f"by {n}", devices=2, ranks_per_client=n) for n in (1, 2)], outcome_of(sharded)


def test_two_ranks_on_devices_equal_one_cpu():
    expected = [spilling(1, "one")] * 2, outcome_of(SHARDED.fit(1, precision="64-true", barebones=True))
    assert_same(on_device(on_two_ranks, size=2), expected, 1e-10)


class Packed(ClientModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.LSTM(2, 3), nn.Linear(3, 2)

    def forward(self, sequences):
        return self.head(self.body(sequences)[1][0][-1])


def pack(samples):
    sequences, labels = zip(*samples, strict=True)
    return pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)


def packed():
    own = {"a": [(torch.arange(2.0 * length).view(-1, 2).sin(), length % 2) for length in (1, 3, 2)]}
    data = FederatedDataModule.from_clients(own, test=own, collate_fn=pack, num_classes=2)
    fitted = fit(FedAvg(), 1, None, None, Packed(), data)
    return fitted.global_state_dict(), fitted.test(verbose=False)


def test_a_packed_sequence_arrives_whole():
    assert_same(on_device(packed), packed(), 1e-6)


def resident():
    simulated.MEMORY = 4 * 1000  # A quarter of it may hold data: one column of 800 bytes, and not two.
    loader = scenarios.run("dense", rounds=0)._simulation.runtime.loader
    loader._resident.clear()
    first, second = torch.zeros(200), torch.zeros(200)
    places = [loader._keep(column).device.type for column in (first, second)]
    del first
    return [*places, loader._keep(second).device.type]


def test_the_room_of_resident_data_is_given_back():
    assert on_device(resident) == ["sim", "cpu", "sim"]


def uploaded_in_pieces():
    device, pin, sizes = simulated.install(), torch.Tensor.pin_memory, []
    devices.PINNED_BYTES, torch.Tensor.pin_memory = 40, lambda own: sizes.append(own.nbytes) or pin(own)
    return devices.upload(torch.arange(24.0).view(4, 6).T, device).cpu(), sizes


def test_a_data_set_is_pinned_a_bounded_piece_at_a_time():
    moved, sizes = on_device(uploaded_in_pieces)
    assert moved.equal(torch.arange(24.0).view(4, 6).T) and sizes == [40, 40, 16]


def around_a_body_on_the_device():
    model = models.GaussianModel(nn.Linear(6, 4).to(simulated.install()), width=2)
    model.build(scenarios.vectors(1, 4).info)
    return {parameter.device.type for parameter in model.parameters()}


def test_a_gaussian_model_is_built_where_its_body_is():
    assert on_device(around_a_body_on_the_device) == {"sim"}
