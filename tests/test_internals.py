"""Each test fails if a library renames, or changes the meaning of, a private name that plfed relies on."""

import multiprocessing
from types import MethodType

import jsonargparse
import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import SumMetric

from plfed.utils import internals


def test_a_layer_reads_its_tensors_from_its_tables():
    layer = nn.BatchNorm1d(1, eps=0.25).eval()
    internals.parameter_table(layer)["bias"] = torch.tensor([5.0])
    internals.buffer_table(layer)["running_var"] = torch.tensor([3.75])
    assert layer(torch.tensor([[4.0]])).item() == 7


def test_the_table_of_children_lists_repeats_and_can_be_replaced():
    stack = nn.Sequential(*[nn.ReLU()] * 2)
    assert list(internals.child_table(stack)) == ["0", "1"]
    internals.set_child_table(stack, {"0": nn.Identity()})
    assert stack(torch.tensor(-1.0)) == -1


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_are_noticed(kind):
    layer = nn.ReLU()
    assert not internals.has_hooks(layer)
    getattr(layer, f"register_{kind}")(lambda *_: None)
    assert internals.has_hooks(layer)


def test_a_recurrent_layer_lets_go_of_borrowed_weights():
    layer = nn.RNN(1, 1)
    internals.parameter_table(layer)["bias_hh_l0"] = borrowed = torch.zeros(1)
    internals.refresh_flat_weights(layer)
    assert any(weight is borrowed for weight in layer._flat_weights)


def test_a_module_reports_the_placement_that_it_is_told():
    internals.report_placement(module := LightningModule(), torch.device("meta"), torch.float64)
    assert (module.device.type, module.dtype) == ("meta", torch.float64)


def test_a_metric_stays_on_its_rank():
    metric = SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda state, group: [state, state])
    internals.keep_on_rank(metric)
    metric.update(3)
    assert metric.compute() == 3


def test_an_ungrouped_collection_updates_every_metric():
    collection = torchmetrics.MetricCollection({"a": torchmetrics.SumMetric(), "b": torchmetrics.SumMetric()})
    collection.update(1.0)
    internals.ungroup(collection)
    collection.reset()
    collection["a"].update(2.0)
    collection.update(1.0)
    assert collection.compute() == {"a": 3, "b": 1}


def test_merged_states_hold_every_sample():
    for kind, expected in ((torchmetrics.MeanMetric, 3.0), (torchmetrics.CatMetric, [1, 2, 6])):
        first, second, merged = kind(), kind(), kind()
        first.update(torch.tensor([1.0, 2.0]))
        second.update(torch.tensor([6.0]))
        internals.merge_states(merged, [first.metric_state, second.metric_state])
        assert merged.update_called and merged.compute().tolist() == expected


def test_relu_backward():
    assert internals.relu_backward(torch.tensor([2.0, 3.0]), torch.tensor([-1.0, 1.0])).tolist() == [0, 3]


def test_the_base_classes_cover_every_dimension():
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert all(issubclass(kind, internals.Convolution) for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d))


def test_trees():
    tree = {"a": (1, [2.5])}
    leaves, structure = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, 2.5] and structure.unflatten(leaves) == tree
    assert internals.tree_map(max, tree, {"a": (2, [0])}) == {"a": (2, [2.5])}
    assert internals.tree_map_only(int, str, tree) == {"a": ("1", [2.5])}


def test_a_modules_trainer_is_read_without_raising():
    module = LightningModule()
    assert internals.attached_trainer(module) is None
    module.trainer = stand_in = object()
    assert internals.attached_trainer(module) is stand_in


def test_hooks_on_tensors_and_optimizers_are_found():
    parameter = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter])
    assert not internals.has_tensor_hooks(parameter) and not internals.has_step_hooks(optimizer)
    with parameter.register_hook(torch.neg):
        assert internals.has_tensor_hooks(parameter)
    parameter.register_post_accumulate_grad_hook(print)
    optimizer.register_step_pre_hook(print)
    assert internals.has_tensor_hooks(parameter) and internals.has_step_hooks(optimizer)


def test_a_change_in_place_raises_the_version():
    before = internals.version_of(tensor := torch.ones(1))
    assert internals.version_of(tensor.add_(1)) > before


def test_a_rule_can_step_outside_vmap_and_back():
    def reverse_the_clients(own):
        assert internals.is_stacked(own) and (internals.vmap_level(), internals.vmap_size()) == (1, 3)
        rows = internals.remove_client_dimension(own, 1, 3)
        with internals.outside_vmap():
            rows = rows.flip(0) + 0 * torch.rand(3)
        return internals.add_client_dimension(rows, 1)

    assert internals.vmap_level() == 0 and not internals.is_stacked(torch.ones(1))
    assert torch.vmap(reverse_the_clients)(torch.arange(3.0)).tolist() == [2, 1, 0]


def test_a_mode_sees_the_calls_inside_attention():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            if func is not nn.functional.multi_head_attention_forward:
                return func(*args, **(kwargs or {}))
            with self:
                return internals.seen_through(func)(*args, **kwargs)

    layer, x = nn.MultiheadAttention(2, 1), torch.ones(3, 1, 2)
    with Watching():
        layer(x, x, x, need_weights=False)
    assert nn.functional.scaled_dot_product_attention in seen


def test_the_hyperparameters_are_those_that_lightning_reads():
    class Configured(LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    entries = internals.hyperparameter_entries(Configured({"width": 3}))
    torch.save(entries | {"state_dict": {}, "pytorch-lightning_version": "2.6.0"}, "a.ckpt")
    assert Configured.load_from_checkpoint("a.ckpt").hparams.width == 3


def test_the_parsing_settings_come_back():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--layer", type=nn.Module)
    with internals.restored_parsing_settings(), pytest.raises(jsonargparse.ArgumentError, match="not allowed"):
        jsonargparse.set_parsing_settings(import_path_denylist=["*"])
        parser.parse_args(["--layer", "torch.nn.ReLU"])
    assert parser.parse_args(["--layer", "torch.nn.ReLU"]).layer.class_path == "torch.nn.ReLU"


def test_a_failed_condition_is_raised_with_its_message():
    internals.assert_later(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="not pixels"):
        internals.assert_later(torch.tensor(False), "not pixels")


def test_persistent_workers_are_stopped_while_their_iterator_lives():
    before = set(multiprocessing.active_children())
    batches = iter(loader := torch.utils.data.DataLoader([1, 2], num_workers=1, persistent_workers=True))
    assert next(batches) == 1 and set(multiprocessing.active_children()) > before
    internals.stop_workers(loader)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("change", ["none", "scheduler", "hook", "patch"])
def test_an_unprofiled_step_leaves_out_nothing_of_the_users(change):
    weight, calls = nn.Parameter(torch.ones(())), []
    optimizer = torch.optim.SGD([weight], lr=0.25)
    if change == "hook":
        optimizer.register_step_post_hook(lambda *_: calls.append(change))
    if change == "patch":
        optimizer.step = MethodType(lambda own: calls.append(change) or torch.optim.SGD.step(own), optimizer)
    if change != "none":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    weight.grad = torch.tensor(2.0)
    (step := internals.unprofiled_step(optimizer))()
    assert (weight.item(), calls) == (0.5, [change] * (change in ("hook", "patch")))
    assert (step == optimizer.step) == bool(calls)
