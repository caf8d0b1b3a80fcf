"""Nested tensors and primitives as a flat dict of tensors, so that nothing ever needs a pickle."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plfed.core.weights import Part, Weights


def pack(tree: Any, prefix: str) -> dict[str, Tensor]:
    """Store copies of the tensors of ``tree`` as ``prefix/0`` and so on, and the rest as JSON in ``prefix``."""
    tensors, keys = dict[str, Tensor](), dict[int, tuple[str, Tensor]]()

    def encode(node: Any) -> Any:
        if isinstance(node, Tensor):
            if (key := keys.setdefault(id(node), (f"{prefix}/{len(tensors)}", node))[0]) not in tensors:
                tensors[key] = to_host(node)
            return {"tensor": key}
        if isinstance(node, Weights):
            return {"weights": sorted(node.part.names), "params": encode(node.params), "buffers": encode(node.buffers)}
        if isinstance(node, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in node.items()]}
        if isinstance(node, tuple | list):
            return {"tuple" if isinstance(node, tuple) else "list": [encode(item) for item in node]}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise TypeError(f"A {type(node).__name__} cannot be stored. Keep tensors, numbers, text, lists and dicts.")

    text = json.dumps(encode(tree))
    return tensors | {prefix: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def unpack(
    tensors: Mapping[str, Tensor], prefix: str, whole: Part | None = None, device: torch.device | str = "cpu"
) -> Any:
    """Undo :func:`pack`, for the model whose tensors ``whole`` lists."""

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]].to(device, copy=True)
        if "weights" in node and whole is not None:
            return Weights(whole.of(node["weights"]), decode(node["params"]), decode(node["buffers"]))
        if "dict" in node:
            return {decode(key): decode(value) for key, value in node["dict"]}
        return tuple(map(decode, node["tuple"])) if "tuple" in node else list(map(decode, node["list"]))

    return decode(json.loads(tensors[prefix].numpy().tobytes()))


def to_host(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU that keeps no larger tensor alive."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
