"""FML: a private model and the shared one teach each other."""

from torch import Tensor

from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.protocol import (
    Algorithm,
    Amount,
    ClientCallback,
    Cohort,
    Evaluation,
    Objective,
    State,
    Weights,
    Work,
)
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_range


def distillation(weight: float) -> Objective:
    """Adds ``weight`` times the mean KL(p_teacher ‖ p), where the extra ``teacher`` holds log-probabilities."""

    def penalty(seen: Evaluation, teacher: Tensor) -> Tensor:
        return weight * (teacher.exp() * (teacher - seen.logits.log_softmax(1))).sum(1).mean()

    return Objective(penalty)


class FMLClient(ClientCallback):
    needs = ("classes",)

    def __init__(self, work: Work, alpha: float, beta: float) -> None:
        self.work = work
        self.alpha, self.beta = check_range("alpha", alpha, 0, 1, "[]"), check_range("beta", beta, 0, 1, "[]")

    def initial_state(self, model: Weights) -> State:
        return {"model": model}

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

    def local_update(self, cohort: Cohort, message: State) -> State:
        self.train(cohort, cohort.state["model"], w := cohort.model(message["model"]), self.work)
        return {"model": w}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        self.train(cohort, cohort.state["model"], cohort.model(message["model"]), work or Work(epochs=10))
        return cohort.state["model"]


class FML(Algorithm):
    """A private model v_k and a copy w_k of the server's step on each batch. With p_v and p_w their softmax outputs::

        v_k:  α CE + (1 − α) KL(p_w ‖ p_v)
        w_k:  β CE + (1 − β) KL(p_v ‖ p_w)

    Each teacher is constant in the other's loss, and runs in eval mode. The server averages the w_k, and a client
    predicts with v_k. Shen et al., "Federated Mutual Learning", 2020.

    Args:
        alpha: The weight α of the labels for the private model; 1 makes it Local.
        beta: The weight β of the labels for the shared model; 1 makes it FedAvg.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        server = Averaging("all", reducer or Mean("uniform"), server_optimizer)
        super().__init__(FMLClient(Work.of(epochs, steps), alpha, beta), server)
