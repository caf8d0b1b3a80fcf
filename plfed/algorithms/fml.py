"""FML: a private model and the shared one teach each other."""

from typing import Any

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Cohort, Server, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer, shared_part
from plfed.algorithms.local import LocalClient
from plfed.algorithms.outputs import Evaluation, Objective
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_range


def distillation(weight: float) -> Objective:
    """Adds ``weight`` times the mean KL(p_teacher ‖ p), where the extra ``teacher`` holds log-probabilities."""

    def penalty(seen: Evaluation, teacher: Tensor) -> Tensor:
        return weight * (teacher.exp() * (teacher - seen.logits.log_softmax(1))).sum(1).mean()

    return Objective(penalty)


def is_paired(w: Weights) -> bool:
    """Whether the model is a ``PairedModel``, whose head is v and whose body is w."""
    return any(slot.traits["class"] == "SharedHead" for slot in w.part.slots.values())


def both_logits(module: Any, data: Any) -> Tensor:
    inputs = module.split_batch(data)[0]
    return torch.stack([module.head(inputs), module.body(inputs)])


class FMLClient(LocalClient):
    needs = ("classes",)

    def __init__(self, work: Work, alpha: float, beta: float) -> None:
        self.work = work
        self.alpha, self.beta = check_range("alpha", alpha, 0, 1, "[]"), check_range("beta", beta, 0, 1, "[]")

    def initial_state(self, model: Weights) -> State:
        return {"model": model.select("head" if is_paired(model) else "all")}

    def train(self, cohort: Cohort, v: Weights, w: Weights, work: Work) -> None:
        with (
            cohort.stepping(v, loss=distillation(1 - self.alpha), name="personal") as step_v,
            cohort.stepping(w, loss=distillation(1 - self.beta)) as step_w,
        ):
            for batch in cohort.batches(work):
                p_v, p_w = (cohort.evaluate(model[batch.rows], batch).logits.log_softmax(2) for model in (v, w))
                ones = p_v.new_ones(len(batch), batch.size)
                step_v(batch.with_extras(teacher=p_w, sample_weights=self.alpha * ones))
                step_w(batch.with_extras(teacher=p_v, sample_weights=self.beta * ones))

    def train_pair(self, cohort: Cohort, message: State, work: Work) -> Weights:
        def loss(module: Any, data: Any, teachers: Tensor) -> Tensor:
            (v, w), y = (logits := both_logits(module, data)), module.split_batch(data)[1]
            kl_v, kl_w = (teachers.exp() * (teachers - logits.log_softmax(2))).sum(2).mean(1)
            labels = self.alpha * module.loss(v, y) + self.beta * module.loss(w, y)
            return labels + (1 - self.alpha) * kl_v + (1 - self.beta) * kl_w

        with cohort.stepping(pair := self.personalize(cohort, message), loss=loss) as step:
            for batch in cohort.batches(work):
                p = cohort.evaluate(pair[batch.rows], batch, both_logits).log_softmax(3)
                step(batch.with_extras(teachers=p.flip(1)))
        cohort.state["model"] = pair.select("head")
        return pair

    def local_update(self, cohort: Cohort, message: State) -> State:
        if is_paired(message["model"]):
            return {"model": self.train_pair(cohort, message, self.work).select("body")}
        self.train(cohort, cohort.state["model"], w := cohort.model(message["model"]), self.work)
        return {"model": w}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        if is_paired(message["model"]):
            return self.train_pair(cohort, message, work or Work(epochs=10))
        self.train(cohort, cohort.state["model"], cohort.model(message["model"]), work or Work(epochs=10))
        return cohort.state["model"]


class FMLServer(Averaging):
    def initial_state(self, server: Server) -> State:
        shared = shared_part(server, "body" if is_paired(server.initial) else "all")
        return super().initial_state(server) | {"model": shared}


class FML(Algorithm):
    """A private model v_k and a copy w_k of the server's step on each batch. With p_v and p_w their softmax outputs::

        v_k:  α CE + (1 − α) KL(p_w ‖ p_v)
        w_k:  β CE + (1 − β) KL(p_v ‖ p_w)

    Each teacher is constant in the other's loss, and runs in eval mode. The server averages the w_k, and a client
    predicts with v_k. In a group or a ``PairedModel``, w is the ``shared`` model. Shen et al., "Federated Mutual
    Learning", 2020.

    Args:
        alpha: The weight α of the labels for the private model; 1 makes it Local.
        beta: The weight β of the labels for the shared model; 1 makes it FedAvg.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike = ("shared",)

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        server = FMLServer("all", reducer or Mean("uniform"), server_optimizer)
        super().__init__(FMLClient(Work.of(epochs, steps), alpha, beta), server)
