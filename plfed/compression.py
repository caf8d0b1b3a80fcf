"""Compressed uploads: a client sends Q(Δ) in place of its change Δ to the weights that it received."""

import math
import warnings
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.core.channels import SiteChannel, Transfer
from plfed.core.weights import Weights
from plfed.site.site import Site
from plfed.utils.checks import check_count, check_range
from plfed.utils.configured import Configured
from plfed.utils.seeding import torch_generator

__all__ = ["QSGD", "Compression", "RandK", "Sign", "TopK"]


class Compression(Configured, ABC):
    """A compressor Q. Subclass it, and implement ``__call__`` and :meth:`nbytes`.

    Attributes:
        error_feedback: Whether a client keeps what was lost, e, and adds it to its next change: it sends Q(Δ + e), and
            sets e ← Δ + e − Q(Δ + e). That needs ‖Q(x) − x‖ < ‖x‖, in expectation.
    """

    error_feedback = False

    @abstractmethod
    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """What the server decodes when one client sends the vector ``x``. ``generator`` is on the CPU."""

    @abstractmethod
    def nbytes(self, size: int, value_bytes: int = 4) -> int:
        """The length of the encoding of ``size`` values, where a whole value takes ``value_bytes``."""

    def at_site(self, site: Site) -> SiteChannel:
        return CompressedUploads(self, site)


def _kept(fraction: float, size: int) -> int:
    return max(1, int(fraction * size + 0.5))


class TopK(Compression):
    """Sends the k values of largest magnitude, with their positions as a list or a bitmap, whichever is shorter.

    >>> TopK(0.5)(torch.tensor([3.0, -4.0, 0.0, 1.0]), torch.Generator())
    tensor([ 3., -4.,  0.,  0.])

    Args:
        fraction: The share of the values to send. Ties go to the lower position.
        error_feedback: Whether a client adds what it left out to its next change.
    """

    def __init__(self, fraction: float = 0.1, error_feedback: bool = True) -> None:
        self.fraction, self.error_feedback = check_range("fraction", fraction, 0, 1, "(]"), error_feedback

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        k, magnitudes = _kept(self.fraction, len(x)), x.abs()
        least = magnitudes.topk(k, sorted=False).values.min()
        above, tied = magnitudes > least, magnitudes == least
        return torch.where(above | (tied & (tied.cumsum(0) <= k - above.sum())), x, 0)

    def nbytes(self, size: int, value_bytes: int = 4) -> int:
        k = _kept(self.fraction, size)
        return k * value_bytes + math.ceil(min(k * (size - 1).bit_length(), size) / 8)


class RandK(Compression):
    """Sends k values at random positions, which the server works out from a seed that both ends know.

    Args:
        fraction: The share of the values to send.
        unbiased: Whether to divide them by that share, so that the expected value of Q(x) is x.
        error_feedback: Whether a client adds what it left out to its next change. It does unless ``unbiased``.
    """

    def __init__(self, fraction: float = 0.1, unbiased: bool = False, error_feedback: bool | None = None) -> None:
        if unbiased and error_feedback:
            raise ValueError("Unbiased RandK can diverge under error feedback. Drop `unbiased` or `error_feedback`.")
        self.fraction, self.unbiased = check_range("fraction", fraction, 0, 1, "(]"), unbiased
        self.error_feedback = not unbiased if error_feedback is None else error_feedback

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        positions = torch.randperm(len(x), generator=generator)[: _kept(self.fraction, len(x))].to(x.device)
        scale = len(x) / len(positions) if self.unbiased else 1
        return torch.zeros_like(x).index_copy_(0, positions, scale * x[positions])

    def nbytes(self, size: int, value_bytes: int = 4) -> int:
        return _kept(self.fraction, size) * value_bytes


class QSGD(Compression):
    """Sends the norm, and each value as a sign and a level, rounded at random so that Q(x) is unbiased::

        Q(x)_i = sign(x_i) (‖x‖/s) ⌊s |x_i| / ‖x‖ + u_i⌋,      u_i uniform on [0, 1)

    Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and Encoding", 2017. It has no error
    feedback, under which it can diverge.

    Args:
        levels: The number s of levels above zero. 7 takes four bits a value, and 127 takes eight.
        block_size: Give each run of this many values a norm of its own, as the error grows with their number.
    """

    def __init__(self, levels: int = 7, block_size: int | None = None) -> None:
        self.levels = check_count("levels", levels)
        self.block_size = None if block_size is None else check_count("block_size", block_size)

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        width = min(self.block_size or len(x), len(x))
        blocks = F.pad(x, (0, -len(x) % width)).view(-1, width)
        step = blocks.norm(dim=1, keepdim=True) / self.levels
        u = torch.rand(blocks.shape, generator=generator).to(x)
        levels = torch.where(step > 0, blocks.abs() / step + u, 0).floor_().clamp_(max=self.levels)
        return (blocks.sign() * step * levels).flatten()[: len(x)]

    def nbytes(self, size: int, value_bytes: int = 4) -> int:
        norms = math.ceil(size / (self.block_size or size))
        return norms * value_bytes + math.ceil(size * (1 + self.levels.bit_length()) / 8)


class Sign(Compression):
    """Sends a bit for each value, and their mean magnitude: Q(x)_i = ±‖x‖₁/d, with + at zero.

    >>> Sign()(torch.tensor([3.0, -4.0, 0.0, 1.0]), torch.Generator())
    tensor([ 2., -2.,  2.,  2.])

    Args:
        error_feedback: Whether a client adds what was lost to its next change.
    """

    def __init__(self, error_feedback: bool = True) -> None:
        self.error_feedback = error_feedback

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        scale = x.abs().mean()
        return torch.where(x < 0, -scale, scale)

    def nbytes(self, size: int, value_bytes: int = 4) -> int:
        return value_bytes + math.ceil(size / 8)


class CompressedUploads:
    """Compresses each upload of weights that the server sent. Buffers and other tensors travel whole."""

    def __init__(self, compress: Compression, site: Site) -> None:
        self._compress, self._seed, self._algorithm = compress, site.options.seed, site.algorithm
        if compress.error_feedback:
            site.visits.reserve(site.model.layout.initial.nbytes)

    def send(self, transfer: Transfer) -> None:
        starts = {key: start for key in transfer.upload if (start := transfer.start_of(key)) and start.part.size}
        if transfer.upload and not starts:
            name, keys = type(self._compress).__name__, ", ".join(map(repr, transfer.upload))
            if any(isinstance(value, Weights) and value.part.size for value in transfer.upload.values()):
                why = f"its upload {keys} is not a change to weights that the server sent under the same name"
                raise ValueError(f"{self._algorithm} cannot be used with {name}: {why}. Remove `compression`.")
            warnings.warn(f"{self._algorithm} uploads {keys} whole, as {name} acts on weights alone.", stacklevel=1)
        for key, start in starts.items():
            changes = transfer.upload[key] - start
            decoded = torch.stack([self._encode(transfer, row, key, change) for row, change in enumerate(changes)])
            transfer.upload[key] = transfer.upload[key].with_params(start.params + decoded)
            transfer.nbytes += len(changes) * self._compress.nbytes(start.part.size, changes.element_size())
            transfer.nbytes -= changes.nbytes

    def _encode(self, transfer: Transfer, row: int, key: str, change: Tensor) -> Tensor:
        cohort, memory, name = transfer.cohort, transfer.memory[row], f"residual/{key}"
        if name in memory:
            change = change + memory[name].to(change.device)
        generator = torch_generator(self._seed, cohort.round, cohort.ids[row], transfer.exchange, "compress", key)
        decoded = self._compress(change, generator)
        if self._compress.error_feedback:
            memory[name] = change - decoded
        return decoded + 0 * change.sum()  # A change that is not finite stays so, whichever values were left out.
