"""FedFomo: a client starts from a mixture of those models that lower its loss on held-out training data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import put_rows
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_count, check_range

EXPLORATION, EXPLORATION_DECAY = 0.3, 0.05


class FedFomoClient(LocalClient):
    def __init__(self, work: Work, held_out: float) -> None:
        self.work, self.held_out = work, check_range("held_out", held_out, 0, 1, "()")

    def initial_state(self, model: Weights) -> State:
        return {"model": model, "start": model.clone()}

    def mix_and_train(self, cohort: Cohort, others: list[Weights], work: Work) -> Tensor:
        """Returns the score a_j of each of the ``others``."""
        rest, held = cohort.split(self.held_out, "fomo")
        v, b = cohort.state["model"], cohort.state["start"]
        scores = v.params.new_zeros(len(cohort), len(others) + 1)
        if others:
            baseline, total = held.losses(b), torch.zeros_like(v.params)
            for score, candidate in zip(scores.T, [*others, v], strict=True):
                score[:] = (baseline - held.losses(candidate)) / ((candidate - b).norm(dim=1) + 1e-5)
                total += score.clamp(min=0).unsqueeze(1) * candidate.params
            weight = scores.clamp(min=0).sum(1, keepdim=True)
            v.params[:] = torch.where(weight > 0, total / weight, v.params)
        cohort.state["start"] = v.clone()
        cohort.fit(v, rest.batches(work))
        return scores[:, :-1]

    def local_update(self, cohort: Cohort, message: State) -> State:
        others = [message["models"][:, place] for place in range(message["models"].params.shape[1])]
        return {"scores": self.mix_and_train(cohort, others, self.work), "own": cohort.state["model"]}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        others = [message["models"][place] for place in range(len(message["models"].params))]
        self.mix_and_train(cohort, others, work or Work(epochs=10))
        return cohort.state["model"]


class FedFomoServer(Aggregator):
    stacked = ("own", "scores")

    def __init__(self, models: int) -> None:
        self.models = check_count("models", models, 0)

    def initial_state(self, server: Server) -> State:
        count, initial = server.num_clients, server.initial
        needed = (count + server.num_sampled * min(self.models, count)) * initial.nbytes + 8 * count**2
        server.check_memory(needed, "Use fewer clients, fewer `models` or a smaller model")
        models = initial.with_params(initial.params.repeat(count, 1))
        return {"models": models, "affinity": initial.params.new_zeros(count, count), "heard": [False] * count}

    def choose(self, server: Server, clients: Sequence[int]) -> list[list[int]]:
        """Whose models each client gets: by affinity, with ties and some early picks at random."""
        chance, heard, chosen = EXPLORATION - EXPLORATION_DECAY * (server.round - 1), server.state["heard"], []
        for client, affinity in zip(clients, server.state["affinity"][list(clients)].tolist(), strict=True):
            random = server.random(f"fomo/{server.ids[client]}")
            others = [j for j in random.permutation(server.num_clients).tolist() if j != client]
            others.sort(key=lambda j: (not heard[j], -affinity[j]))
            picks = range(min(self.models, len(others)))
            chosen.append([others.pop(random.randint(len(others)) if random.rand() < chance else 0) for _ in picks])
        return chosen

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        return {"models": server.state["models"][torch.tensor(self.choose(server, clients), dtype=torch.long)]}

    def newcomer_message(self, server: Server) -> State:
        heard = [client for client, heard in enumerate(server.state["heard"]) if heard and self.models]
        return {"models": server.state["models"][torch.tensor(heard, dtype=torch.long)]}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        chosen = torch.tensor(self.choose(server, uploads.clients), dtype=torch.long)
        server.state["affinity"][torch.tensor(uploads.clients).unsqueeze(1), chosen] += uploads.stack("scores")
        put_rows(server.state["models"], uploads.clients, uploads.stack("own"))
        for client in uploads.clients:
            server.state["heard"][client] = True


class FedFomo(Algorithm):
    """A client is sent the M models of highest affinity to it, and scores them and its own v_k on held-out data::

        a_j = (L(b_k) − L(v_j)) / ‖v_j − b_k‖
        b_k ← Σ max(a_j, 0) v_j / Σ max(a_j, 0),  or v_k if no a_j is positive

    It trains v_k from b_k on the rest of its training data, and the server adds the a_j to its affinities. Zhang et
    al., "Personalized Federated Learning with First Order Model Optimization", 2021.

    Args:
        models: The number M of other clients' models that a client is sent; 0 is Local on the rest of the data.
        held_out: The share of a client's training data that gives the loss L, and is not trained on.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("personal",)

    def __init__(
        self, models: int = 5, held_out: float = 0.2, epochs: Amount | None = None, steps: Amount | None = None
    ) -> None:
        super().__init__(FedFomoClient(Work.of(epochs, steps), held_out), FedFomoServer(models))
