"""Times a FedAvg round of each module in the Lightning corpus, beside a plain loop that calls the same hooks.

    python -m tests.benchmarks.corpus [NAME ...]

There are 40 clients of 30 to 90 samples, in batches of 10. The two take turns, and the first turn is not counted.
"""

import argparse
import logging
import statistics
import warnings
from copy import deepcopy
from types import SimpleNamespace

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.client import defines
from plfed.training.module.stand_in import clip_gradients
from plfed.training.optimization.optimizers import parse_optimizers
from tests.benchmarks.rounds import TakeTurns
from tests.lightning import corpus, stateful
from tests.lightning.oracle import make

MODULES = {kind.__name__: kind for kind in corpus.modules_in(corpus) + corpus.modules_in(stateful)}
BATCH_SIZE = 10


class HandLoop:
    """A deep copy, a DataLoader and an optimizer for each client, then a mean. Clients keep nothing between rounds."""

    def __init__(self, module, clients, rounds):
        self.module, self.clients, self.rounds, self.round = module, clients, rounds, 0
        self.hooks = {name for name in dir(type(module)) if not name.startswith("_") and defines(module, name)}

    def __call__(self):
        copy = torch.no_grad()(deepcopy)  # Or the copy of a TorchScript module has no leaves to train.
        states = [self.train(copy(self.module), dataset) for dataset in self.clients.values()]
        shares = torch.tensor([len(dataset) for dataset in self.clients.values()])
        shares = (shares / shares.sum()).tolist()
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(sum(state[name] * share for state, share in zip(states, shares, strict=True)))
        self.round += 1

    def train(self, local, dataset):
        def call(hook, *arguments):
            return getattr(local, hook)(*arguments) if hook in self.hooks else None

        def closure():
            returned["loss"] = loss = local.training_step(batch, index)
            optimizer.zero_grad()
            if loss is not None:
                (loss["loss"] if isinstance(loss, dict) else loss).backward()
            call("on_after_backward")
            call("on_before_optimizer_step", optimizer)
            call("configure_gradient_clipping", optimizer)
            return loss

        loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=getattr(local, "collate", None))
        local.trainer = trainer = SimpleNamespace(current_epoch=self.round, global_step=0, training=True)
        trainer.max_epochs, trainer.estimated_stepping_batches = self.rounds, self.rounds * len(loader)
        trainer.train_dataloader, logged = loader, {}
        call("setup", "fit")
        trainer.optimizers, schedules = parse_optimizers(local.configure_optimizers())
        optimizer, schedulers = trainer.optimizers[0], [config.scheduler for config in schedules]
        local.log = lambda name, value, **_: logged.update({name: value})
        local.log_dict = lambda values, **_: logged.update(all=values)
        local.optimizers = lambda: trainer.optimizers if len(trainer.optimizers) > 1 else optimizer
        local.lr_schedulers = lambda: schedulers if len(schedulers) > 1 else schedulers[0]
        local.manual_backward, local.clip_gradients = torch.Tensor.backward, clip_gradients
        call("on_train_start")
        call("on_train_epoch_start")
        for index, batch in enumerate(loader):
            if "on_before_batch_transfer" in self.hooks:
                batch = local.transfer_batch_to_device(local.on_before_batch_transfer(batch, 0), local.device, 0)
                batch = local.on_after_batch_transfer(batch, 0)
            if call("on_train_batch_start", batch, index) == -1:
                break
            returned = {}
            if not local.automatic_optimization:
                local.training_step(batch, index)
            elif "optimizer_step" in self.hooks:
                local.optimizer_step(self.round, index, optimizer, closure)
            else:
                optimizer.step(closure)
            trainer.global_step += 1
            for config in schedules:
                if config.interval == "step" and not isinstance(config.scheduler, ReduceLROnPlateau):
                    config.scheduler.step()
            call("on_train_batch_end", returned, batch, index)
        call("on_train_epoch_end")
        for value in logged.values():
            if isinstance(value, torch.nn.Module):
                value.compute()
        return local.state_dict()


def measure(kind, repeats):
    """The median seconds of plfed's round and of the plain loop's."""
    module, sizes = make(kind), (2 * torch.randint(15, 46, (40,))).tolist()  # BatchNorm fails on a batch of one.
    clients = {str(client): module.samples(size) for client, size in enumerate(sizes)}
    val, collate = {client: samples[:2] for client, samples in clients.items()}, getattr(module, "collate", None)
    data = FederatedDataModule.from_clients(clients, val, batch_size=BATCH_SIZE, collate_fn=collate)
    turns = TakeTurns({"plain": HandLoop(make(kind), clients, repeats + 1)})
    options = {"accelerator": "cpu", "devices": 1, "check_val_every_n_rounds": 1000, "barebones": True}
    trainer = FederatedTrainer(repeats + 1, callbacks=turns, **options)
    trainer.fit(module, data, FedAvg())
    return [statistics.median(seconds[1:]) for seconds in turns.seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODULES))
    parser.add_argument("--repeats", type=int, default=3, help="rounds to count")
    args = parser.parse_args()
    logging.getLogger("plfed").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    print(f"{'Median seconds a round':26}{'plfed':>8}{'plain':>8}{'speed-up':>10}")
    for name in args.names:
        ours, plain = measure(MODULES[name], args.repeats)
        print(f"{name:26}{ours:8.3f}{plain:8.3f}{plain / ours:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
