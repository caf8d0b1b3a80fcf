"""What a local step costs on the simulated device: uploads do not grow with the cohort, and plfed adds no wait."""

import re
from collections import Counter
from functools import partial

import pytest
import torch

from plfed import models
from plfed.algorithms import FedAvg
from plfed.data.transforms import Normalize
from tests.devices import scenarios, simulated, waits
from tests.devices.scenarios import on_device
from tests.runs.federation import fit


def uploads_of_a_step(name):
    """For cohorts of two and of four: the further copies to the device that one more step makes."""
    pin, copies = torch.Tensor.pin_memory, []
    torch.Tensor.pin_memory = lambda tensor: copies.append(None) or pin(tensor)

    def count(clients, samples):
        counts = []
        for rounds in (1, 2):
            copies.clear()
            scenarios.run(name, clients, samples, rounds, check_val_every_n_rounds=None, executor="batched")
            counts.append(len(copies))
        return counts[1] - counts[0]

    return [count(clients, 8) - count(clients, 4) for clients in (2, 4)]


@pytest.mark.parametrize("name", ["augmented images", "lazy data", "dropout", "private", "private images"])
def test_a_steps_uploads_do_not_grow_with_the_cohort(name):
    few, many = on_device(uploads_of_a_step, name)
    assert 0 < few == many <= (7 if "private" in name else 3)


def operations_of_a_step(name):
    """For cohorts of two and of four: the further operations on the device that one more step takes."""
    check, operations = simulated._check, []
    simulated._check = lambda operation, *given: operations.append(operation) or check(operation, *given)

    def count(clients, samples):
        operations.clear()
        scenarios.run(name, clients, samples, 1, check_val_every_n_rounds=None, executor="batched")
        return Counter(map(str, operations))

    return [dict(count(clients, 8) - count(clients, 4)) for clients in (2, 4)]


@pytest.mark.parametrize("name", ["augmented images", "dropout", "private", "private images"])
def test_a_steps_operations_grow_with_the_cohort_only_by_each_clients_dropout_mask(name):
    few, many = map(Counter, on_device(operations_of_a_step, name))
    assert few and many - few == ({"aten.native_dropout.default": 2} if name == "dropout" else {})


def pictures(samples, normalised):
    def draw(count, generator):
        pixels = torch.randint(256, (count, 3, 16, 16), generator=generator, dtype=torch.uint8)
        return pixels if normalised else pixels / 255

    return scenarios.clients(draw, 1, samples, transform=Normalize([0.5], [0.5]) if normalised else None)


def waits_of_a_step(kind):
    from tests.pretrained import tiny
    from tests.pretrained.test_images import save_timm

    if kind in ("bert", "gpt2"):
        make, data = tiny.lora, lambda samples: tiny.clients([samples], labelled=kind == "bert")
        name = tiny.save_model(kind, kind)
    else:
        make, data = partial(models.TimmModel, lr=1e-3), partial(pictures, normalised=kind == "normalised")
        name = save_timm("test_resnet")
    found = []
    for samples in (4, 8):
        counting = waits.Counting()
        options = {"participation": 1, "enable_checkpointing": False, "check_val_every_n_rounds": None}
        fit(FedAvg(), 2, None, None, make(name), data(samples), callbacks=counting, **options)
        found.append(counting.found)
    return dict(found[1] - found[0])


def waits_by_model():
    return {kind: waits_of_a_step(kind) for kind in ("bert", "gpt2", "normalised", "floats")}


def test_a_pretrained_model_waits_only_where_transformers_looks_at_its_mask():
    for library in ("transformers", "peft", "timm"):
        pytest.importorskip(library)
    found = on_device(waits_by_model)
    assert found["normalised"] == found["floats"] == {}
    for kind, most in (("bert", 1), ("gpt2", 2)):
        assert all(re.match(r"\S*transformers_model.py:\d+ forward", place) for place in found[kind])
        assert sum(found[kind].values()) <= most
