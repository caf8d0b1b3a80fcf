"""Winograd's 5×5 convolution for CPUs, which takes 81 products for a 5×5 tile of outputs in place of 625.

Convolving is multiplying polynomials: evaluate both at n points, multiply the values, and interpolate. A layer's
correlation is the transpose of that (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
"""

import math
from functools import cache, lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

KERNEL = 5
TILES = (4, 5)  # Larger tiles save more products, and lose digits fast.
LEAST_SAVING = 3.5  # Its products are small and wait for memory, so they must be this many times fewer.
MOST_VALUES = 2**22  # The tiles of a larger batch fall out of the cache.


def is_eligible(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    return (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((KERNEL, KERNEL), (1, 1), (1, 1), 1)


def forward(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """An eligible layer's output, by whichever way is cheaper for ``x``."""
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and x.dim() == 4 and x.shape[1] == layer.in_channels and x.stride(1) == 1:
        padding = int(layer.padding[0]), int(layer.padding[1])
        height, width = _output_sides(x, padding)
        if tile := _best_tile(len(x), layer.in_channels, layer.out_channels, height, width):
            return convolve(x, layer.weight, layer.bias, padding, tile)
    return nn.Conv2d.forward(layer, x)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], tile: int) -> Tensor:
    """``conv2d`` in squares of ``tile`` outputs a side. The result has its channels last."""
    (count, inputs), outputs, (height, width) = x.shape[:2], len(weight), _output_sides(x, padding)
    down, across = math.ceil(height / tile), math.ceil(width / tile)
    margins = (padding[1], padding[1] + across * tile - width, padding[0], padding[0] + down * tile - height)
    pixels = (F.pad(x, margins) if any(margins) else x).permute(2, 3, 0, 1).reshape(-1, count * inputs)
    for_data, for_kernel, for_result = _transforms(tile, x.dtype)

    data = _on_both_axes(for_data, pixels.index_select(0, _tile_pixels(down, across, tile)))
    kernel = for_kernel @ weight.permute(2, 3, 0, 1).reshape(KERNEL**2, -1)
    products = torch.bmm(data.view(len(kernel), -1, inputs), kernel.view(-1, outputs, inputs).mT)
    tiles = _on_both_axes(for_result, products).view(tile, tile, down, across, count, outputs)

    y = tiles.permute(4, 2, 0, 3, 1, 5).reshape(count, down * tile, across * tile, outputs)[:, :height, :width]
    return (y if bias is None else y + bias).contiguous().permute(0, 3, 1, 2)


def _output_sides(x: Tensor, padding: tuple[int, int]) -> tuple[int, int]:
    return x.shape[2] + 2 * padding[0] - KERNEL + 1, x.shape[3] + 2 * padding[1] - KERNEL + 1


@lru_cache(1024)
def _best_tile(count: int, inputs: int, outputs: int, height: int, width: int) -> int | None:
    """The tile that takes the fewest multiplications, or ``None`` if none saves enough."""
    costs = {}
    for tile in TILES:
        side, tiles = tile + KERNEL - 1, count * math.ceil(height / tile) * math.ceil(width / tile)
        if min(height, width) > 0 and tiles * side**2 * max(inputs, outputs) <= MOST_VALUES:
            transforms = tiles * side * (2 * side**2 * inputs + (side + tile) * tile * outputs)
            costs[tile] = transforms + side**2 * inputs * outputs * (tiles + KERNEL**2)
    direct = count * inputs * outputs * height * width * KERNEL**2
    return min((tile for tile in costs if LEAST_SAVING * costs[tile] < direct), key=costs.__getitem__, default=None)


@cache
@torch.inference_mode(False)  # What is cached is used in training too.
def _transforms(tile: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices for one axis of the data, both axes of the kernel, and one axis of the result."""
    side = tile + KERNEL - 1
    angles = torch.arange(side, dtype=torch.float64).unsqueeze(1) * math.pi / side

    def evaluation(terms: int) -> Tensor:
        """Homogeneous polynomials at evenly spaced angles, which round less than the usual 0, ±1, ±2, ±½."""
        powers = torch.arange(terms)
        return angles.sin() ** powers * angles.cos() ** powers.flip(0)

    matrices = evaluation(side).inverse().T, torch.kron(evaluation(KERNEL), evaluation(KERNEL)), evaluation(tile).T
    for_data, for_kernel, for_result = (matrix.to(dtype).contiguous() for matrix in matrices)
    return for_data, for_kernel, for_result


@lru_cache(64)
@torch.inference_mode(False)
def _tile_pixels(down: int, across: int, tile: int) -> Tensor:
    """The pixels that the tiles read, by their row and column within a tile, and then by tile."""
    offsets = torch.arange(tile + KERNEL - 1).unsqueeze(1)
    rows, columns = (offsets + tile * torch.arange(tiles) for tiles in (down, across))
    return (rows[:, None, :, None] * (across * tile + KERNEL - 1) + columns[None, :, None, :]).flatten()


def _on_both_axes(matrix: Tensor, squares: Tensor) -> Tensor:
    """M S Mᵀ for the squares S, whose two axes lead."""
    rows, side = matrix.shape
    return torch.bmm(matrix.expand(rows, -1, -1), (matrix @ squares.view(side, -1)).view(rows, side, -1))
