"""What a Lightning project's hooks, schedules and settings mean once there are several clients."""

import threading
from copy import deepcopy

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import SCAFFOLD, Ditto, FedAvg, FedAvgFT, FedBABU, FedProx, FedRep, Local, PFedMe
from plfed.callbacks import Callback
from plfed.models import SplitModel
from plfed.utils.seeding import preserved_rng
from tests.engine.support import Net, assert_close, convolutional, federation, fit, models, normed
from tests.lightning import corpus


class Idle(Net):
    """Takes Lightning's own loop, and changes nothing in it."""

    def on_after_backward(self):
        pass


@pytest.mark.filterwarnings("ignore:A batch holds a single sample")
@pytest.mark.parametrize(
    "algorithm", [FedProx(mu=0.5), FedRep(head_epochs=2), Ditto(), SCAFFOLD(), FedAvgFT()], ids=repr
)
def test_a_hook_that_does_nothing_changes_nothing(algorithm):
    def momentum(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0 if algorithm.callback.plain_steps else 0.5)

    plain = Net(normed(), optimizer=momentum)
    hooked = Idle(plain.body, plain.head, momentum)
    options = {"participation": 0.6, "keep_optimizer_state": True, "gradient_clip_val": 0.5}
    assert_close(*(models(fit(model, federation(), algorithm, 3, **options)) for model in (hooked, plain)))


def test_hooks_work_in_float16():
    plain = Net().float()
    hooked, exact = Idle(plain.body, plain.head).float(), models(fit(plain, federation(), FedAvg()))
    assert_close(models(fit(hooked, federation(), FedAvg(), precision="16-mixed")), exact, 5e-3)


class WarmsUp(Net):
    def __init__(self):
        super().__init__()
        type(self).seen = {}

    def configure_optimizers(self):
        optimizer, total = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.setdefault(self.client_id, []).append((self.global_step, self.optimizers().param_groups[0]["lr"]))


def test_a_schedule_of_steps_follows_each_clients_own_and_holds_at_its_end():
    fit(model := WarmsUp(), federation((5, 10, 13, 20)), FedAvg(epochs=2), 6, participation=0.5)
    totals = {"c0": 3 * 2 * 1, "c1": 3 * 2 * 2, "c2": 3 * 2 * 3, "c3": 3 * 2 * 4}  # Visits, epochs and batches.
    assert any(len(seen) > totals[client] for client, seen in model.seen.items())
    for client, seen in model.seen.items():
        assert [step for step, _ in seen] == list(range(len(seen)))
        assert [lr for _, lr in seen] == pytest.approx([0.1 * min(step / totals[client], 1) for step, _ in seen])


def test_an_algorithm_with_steps_of_its_own_refuses_the_hooks_that_it_cannot_call():
    with pytest.raises(ValueError, match=r"on_after_backward.*a rule of its own"):
        fit(Idle(), federation(), PFedMe(steps=1), 1)


def test_the_module_is_handed_back_as_it_was():
    network = corpus.Thaws()
    before = deepcopy(network.state_dict())
    fit(SplitModel(network), federation(shape=(5,)), FedAvg(), 1)
    assert_close(network.state_dict(), before, 0)
    assert all(parameter.requires_grad for parameter in network.parameters()) and "log" not in vars(network)
    with pytest.raises(RuntimeError, match="not attached"):
        network.trainer  # noqa: B018


@pytest.mark.parametrize("option", ["lr", "momentum", "weight_decay"])
def test_a_setting_that_the_networks_own_optimizer_would_ignore_is_refused(option):
    with pytest.raises(ValueError, match=f"`{option}` is 0.5, but Plain makes its own optimizer"):
        fit(SplitModel(corpus.Plain(), **{option: 0.5}), federation(shape=(5,)), FedAvg())


def test_saved_hyperparameters_are_the_runs():
    trainer = fit(SplitModel(corpus.BuildsInSetup()), federation(shape=(5,)), FedAvg(), 1)
    assert "smoothing: 0.1" in (trainer.run_dir / "config.yaml").read_text()


def test_the_head_is_what_patterns_match():
    network = nn.ModuleDict(
        {"a": nn.Sequential(nn.Linear(1, 1), nn.ReLU()), "b": nn.Sequential(nn.Linear(1, 1), nn.ReLU())}
    )
    assert SplitModel(network).head_names == ("b.0",)
    assert SplitModel(network, "*.0").head_names == ("a.0", "b.0")
    with pytest.raises(ValueError, match=r"no module 'c\*'. Choose from: a, b"):
        SplitModel(network, "c*")


def test_a_callback_may_not_change_what_is_trainable():
    class Freezes(Callback):
        def on_round_end(self, trainer, metrics):
            model.head.requires_grad_(False)

    with pytest.raises(RuntimeError, match=r"`requires_grad` of `head.bias` changed"):
        fit(model := Net(), federation(), FedAvg(), callbacks=Freezes())


def test_thawing_what_no_client_holds_is_refused():
    network = corpus.Thaws()
    network.encoder.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"thaws `encoder.0.weight`.*on_train_start"):
        fit(SplitModel(network), federation(shape=(5,)), FedAvg(), 3)


def test_starting_weights_that_would_reach_one_client_are_refused():
    class SetsBias(Net):
        def on_fit_start(self):
            nn.init.zeros_(self.head.bias)

    with pytest.raises(RuntimeError, match=r"`on_fit_start` changes `head.bias`"):
        fit(SetsBias(), federation(), FedAvg())


def test_a_lone_sample_that_batch_norm_cannot_normalise_is_refused_by_name():
    model = Net(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False)))
    with pytest.raises(ValueError, match="track_running_stats=False"):
        fit(model, federation((6, 6)), FedAvg())


class NotesModes(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.head, type(self).modes = nn.Sequential(nn.Dropout(), nn.Linear(6, 3)), set()

    def training_step(self, batch, batch_idx):
        self.modes.add(tuple(layer.training for layer in (self, self.body, *self.body, self.head[0])))
        return F.cross_entropy(self.head(self.body(batch[0])), batch[1])


def test_only_the_dropout_and_norm_layers_of_a_frozen_part_leave_training_mode():
    fit(SplitModel(network := NotesModes(), "head"), federation((5, 10)), FedRep(), 1, executor="loop")
    assert network.modes == {(True, True, True, False, False, True), (True, True, True, True, True, False)}


@pytest.mark.parametrize("algorithm", [FedRep(head_epochs=1), FedAvgFT(), FedBABU()], ids=repr)
def test_a_detector_has_its_head_fitted(algorithm):
    network = corpus.Detector()
    photos = {"a": network.samples(2)}
    data = FederatedDataModule.from_clients(photos, test=photos, collate_fn=network.collate)
    trainer = fit(SplitModel(network, "*.box_predictor"), data, algorithm, 1)
    key = "model.roi_heads.box_predictor.cls_score.bias"
    assert not torch.equal(trainer.client_state_dict("a")[key], network.state_dict()[key])
    assert trainer.test(verbose=False)["test/personal/val_score"] >= 0


def test_feature_maps_may_be_viewed_from_a_later_round_on():
    class ViewsLater(Net):
        def forward(self, x):
            maps = self.body[:3](x)
            return self.head(self.body[4](maps.view(len(x), -1) if self.current_round > 1 else maps.flatten(1)))

    model, data = ViewsLater(convolutional()), federation((9,), (2, 4, 4))
    assert_close(*(models(fit(model, data, Local(), executor=name)) for name in ("auto", "loop")))


def test_a_fit_in_another_thread_waits_its_turn_and_says_so():
    model = Net(nn.Sequential(nn.Linear(4, 6), nn.Dropout()))
    data = FederatedDataModule.from_clients({"a": TensorDataset(torch.randn(9, 4), torch.arange(9) % 3)})
    alone, found = models(fit(model, data, Local())), []
    with pytest.warns(UserWarning, match="threads") as said:
        with preserved_rng():
            thread = threading.Thread(target=lambda: found.append(models(fit(model, data, Local()))))
            thread.start()
            while thread.is_alive() and not len(said):
                torch.rand(1)
        thread.join()
    assert_close(found, [alone], 0)


def test_a_hook_reads_what_was_logged_and_can_stop_the_run():
    class Reports(corpus.Plain):
        def on_train_epoch_end(self):
            seen.append(self.trainer.callback_metrics)
            self.trainer.should_stop = self.current_epoch == 1

    seen = []
    trainer = fit(SplitModel(Reports()), federation((5,), (5,), val_fraction=0.4), Local(), 5)
    assert trainer.current_round == 2
    assert seen[1]["val_loss"] == pytest.approx(trainer.history[0]["val/personal/val_loss"])
    assert seen[1]["train_loss"] == pytest.approx(trainer.history[1]["train/train_loss"])
