"""Generated federations whose truth is known."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor
from torch.utils.data import TensorDataset

from plfed.data.datamodule import Clients, FederatedDataModule
from plfed.data.io.files import check_size
from plfed.utils.checks import check_choice, check_count, check_range
from plfed.utils.seeding import numpy_generator


class SyntheticLinear(FederatedDataModule):
    """Linear regression with a shared representation (Collins et al., 2021).

    ``y = w_iᵀ Bᵀ x + ε`` with ``x ~ N(0, I)``. ``B`` is d×k with orthonormal columns, and ``‖w_i‖ = √k``. The test
    data has no noise.

    Args:
        num_clients: The number of clients, n, including any that ``new_clients`` holds out.
        num_features: The dimension of an input, d.
        rank: The dimension of the representation, k.
        train_samples: The training samples of each client.
        test_samples: The test samples of each client.
        noise: The standard deviation of ε.
        dtype: The precision of the data. Errors below about 1e-7 need float64.

    Attributes:
        representation: The true ``B``, after :meth:`setup`.
        heads: The true ``w_i`` by client id.
    """

    representation: Tensor
    heads: dict[str, Tensor]

    def __init__(
        self,
        num_clients: int = 100,
        num_features: int = 10,
        rank: int = 2,
        train_samples: int = 20,
        test_samples: int = 20,
        noise: float = 1e-3,
        dtype: Literal["float32", "float64"] = "float32",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_clients = check_count("num_clients", num_clients)
        self.rank = check_count("rank", rank)
        self.num_features = check_count("num_features", num_features, minimum=rank)
        self.train_samples = check_count("train_samples", train_samples)
        self.test_samples = check_count("test_samples", test_samples)
        self.noise = check_range("noise", noise)
        self.dtype = check_choice("dtype", dtype, ("float32", "float64"))
        check_size("The data", 8 * num_clients * (train_samples + test_samples) * num_features)

    def load_clients(self) -> Clients:
        rng = numpy_generator(self.seed, "linear")
        basis, triangle = np.linalg.qr(rng.standard_normal((self.num_features, self.rank)))
        basis *= np.sign(np.diag(triangle))  # Libraries differ in these signs.
        heads = rng.standard_normal((self.num_clients, self.rank))
        heads *= np.sqrt(self.rank) / np.linalg.norm(heads, axis=1, keepdims=True)
        self.representation = torch.from_numpy(basis)
        self.heads = {str(client): head for client, head in enumerate(torch.from_numpy(heads))}

        def draw(size: int, noise: float) -> dict[str, TensorDataset]:
            inputs = rng.standard_normal((self.num_clients, size, self.num_features))
            targets = inputs @ basis @ heads[:, :, None] + noise * rng.standard_normal((self.num_clients, size, 1))
            columns = (torch.from_numpy(array.astype(self.dtype)) for array in (inputs, targets))
            return {client: TensorDataset(x, y) for client, x, y in zip(self.heads, *columns, strict=True)}

        return Clients(draw(self.train_samples, self.noise), test=draw(self.test_samples, 0))

    def diagnose(self, global_state: Mapping[str, Tensor]) -> dict[str, float]:
        """``‖(I − QQᵀ) B‖₂``, where ``Q`` spans the rows of the server's k×d weight, if it has exactly one."""
        weights = [tensor for tensor in global_state.values() if tensor.shape == (self.rank, self.num_features)]
        if len(weights) != 1 or not weights[0].isfinite().all():
            return {}
        from scipy.linalg import orth

        learned, truth = orth(weights[0].detach().cpu().double().numpy().T), self.representation.numpy()
        return {"principal_angle_distance": float(np.linalg.norm(truth - learned @ (learned.T @ truth), 2))}


class _SoftmaxTask(FederatedDataModule):
    """Clients of log-normal sizes whose labels are the largest output of a linear model.

    Args:
        num_clients: The number of clients.
        num_features: The dimension of an input.
        num_classes: The number of classes.
        size_factor: A client has this many times ``⌊exp(N(4, 2²))⌋ + 50`` samples.
        test_fraction: The share of each client's samples to test on.
    """

    num_classes: int

    def __init__(
        self,
        num_clients: int = 100,
        num_features: int = 60,
        num_classes: int = 10,
        size_factor: int = 5,
        test_fraction: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_clients = check_count("num_clients", num_clients)
        self.num_features = check_count("num_features", num_features)
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self.size_factor = check_count("size_factor", size_factor)
        self.test_fraction = check_range("test_fraction", test_fraction, 0, 1)
        check_size("The data", 4 * 50 * size_factor * num_clients * (num_features + num_classes))

    def _draw_sizes(self, rng: RandomState) -> np.ndarray:
        sizes = self.size_factor * (rng.lognormal(4, 2, self.num_clients).astype(np.int64) + 50)
        check_size("The data", 4 * int(sizes.sum()) * self.num_features)
        return sizes

    def _clients(self, drawn: Iterable[tuple[np.ndarray, np.ndarray]]) -> Clients:
        """Split each client's inputs and logits. The samples are independent, so the last ones serve for testing."""
        train, test = {}, {}
        for client, (inputs, logits) in enumerate(drawn):
            x, y = torch.from_numpy(inputs).float(), torch.from_numpy(logits.argmax(1))
            cut = max(len(x) - round(self.test_fraction * len(x)), 1)
            train[str(client)] = TensorDataset(x[:cut], y[:cut])
            if cut < len(x):
                test[str(client)] = TensorDataset(x[cut:], y[cut:])
        return Clients(train, test=test)


class Synthetic(_SoftmaxTask):
    """Synthetic(α, β) of the FedProx and pFedMe papers. Seed 0 gives pFedMe's published clients.

    Client k has ``y = argmax(W_kᵀ x + b_k)``, with entries of ``W_k`` and ``b_k`` from ``N(u_k, 1)``, and
    ``x ~ N(m_k, diag(j^−1.2))``, with entries of ``m_k`` from ``N(B_k, 1)``.

    Args:
        alpha: The standard deviation of ``u_k``. It shifts all logits alike, so the labels do not depend on it.
        beta: The standard deviation of ``B_k``: how far the clients' inputs lie apart.
        test_fraction: The share of each client's samples to test on.
    """

    def __init__(self, alpha: float = 0.5, beta: float = 0.5, test_fraction: float = 0.1, **kwargs: Any) -> None:
        super().__init__(test_fraction=test_fraction, **kwargs)
        self.alpha, self.beta = check_range("alpha", alpha), check_range("beta", beta)

    def load_clients(self) -> Clients:
        rng = RandomState(self.seed % 2**32)  # Unhashed, and drawn in the authors' order, to give their data.
        sizes = self._draw_sizes(rng)
        shifts, centres = rng.normal(0, self.alpha, len(sizes)), rng.normal(0, self.beta, len(sizes))
        means = rng.normal(centres[:, None], 1, (len(sizes), self.num_features))
        spread = np.arange(1, self.num_features + 1) ** -0.6

        def draw(size: int, shift: float, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            weight = rng.normal(shift, 1, (self.num_features, self.num_classes))
            bias = rng.normal(shift, 1, self.num_classes)
            inputs = mean + spread * rng.standard_normal((size, self.num_features))
            return inputs, inputs @ weight + bias

        return self._clients(map(draw, sizes, shifts, means))


class SyntheticClusters(_SoftmaxTask):
    """The clustered federation of the FPFC paper.

    A client of cluster l has ``y = argmax(W_l x + b_l + ε)``, with ``x`` uniform on [0, 1), entries of ``W_l`` and
    ``b_l`` from ``N(μ_l, 1)``, and ``μ_l ~ N(0, 1)``.

    Args:
        num_clusters: The number of clusters. Each is a run of consecutive clients, of equal length.
        noise: The standard deviation of ε.

    Attributes:
        clusters: The true cluster of each client, after :meth:`setup`.
    """

    def __init__(self, num_clusters: int = 4, noise: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_clusters = check_count("num_clusters", num_clusters)
        check_count("num_clients", self.num_clients, minimum=num_clusters)
        self.noise = check_range("noise", noise)
        self.clusters = {str(client): client * num_clusters // self.num_clients for client in range(self.num_clients)}

    def load_clients(self) -> Clients:
        rng = numpy_generator(self.seed, "clusters")
        centres = rng.standard_normal((self.num_clusters, 1, 1))
        models = rng.normal(centres, 1, (self.num_clusters, self.num_features + 1, self.num_classes))

        def draw(size: int, cluster: int) -> tuple[np.ndarray, np.ndarray]:
            inputs = rng.random_sample((size, self.num_features))
            noise = rng.normal(0, self.noise, (size, self.num_classes))
            return inputs, inputs @ models[cluster, :-1] + models[cluster, -1] + noise

        return self._clients(map(draw, self._draw_sizes(rng), self.clusters.values()))
