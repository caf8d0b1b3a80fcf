"""Messages as bytes, of JSON and safetensors, and the record of those that sites have sent."""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from plfed.core.packing import pack, unpack
from plfed.utils.internals import tree_map_only

SERVER, JOINED, LEFT, OVERSIZED = "server", "joined", "left", "oversized"
SENT, RECEIVED, FINISHED = "sent.jsonl", "received.jsonl", ".finished-{}"
RETURN_SECONDS = 15  # NVFlare tries to connect every ten seconds.


def to_bytes(message: dict[str, Any], work: Any = None) -> bytes:
    return safetensors.torch.save(pack(message, "message") | pack(work, "work"))


def from_bytes(data: bytes) -> tuple[Any, Callable[..., Any]]:
    """The message, and a function that reads the work beside it, once there is a model for its weights."""
    return unpack(tensors := safetensors.torch.load(data), "message"), partial(unpack, tensors, "work")


def record(path: Path, site: str, message: dict[str, Any], data: bytes) -> None:
    """Add a site's ``message`` to a record: every value of it, but tensors by their types and shapes."""
    shown = tree_map_only(Tensor, lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", message)
    entry = {"time": time.strftime("%FT%T%z"), "site": site, "bytes": len(data), "message": shown}
    with path.open("a", encoding="utf-8") as file:  # A line that a kill has cut short spoils no other.
        print("\n" + json.dumps(entry | {"sha256": hashlib.sha256(data).hexdigest()}), end="", file=file, flush=True)
        os.fsync(file.fileno())


def audit(folder: Path) -> str:
    """For each site and kind of message in a record: how many, their bytes, and every field with its last value."""
    counts, nbytes, fields = Counter[str](), Counter[str](), dict[str, Any]()
    for line in (folder / (RECEIVED if (folder / RECEIVED).exists() else SENT)).read_bytes().splitlines():
        with suppress(json.JSONDecodeError):
            entry = json.loads(line)
            counts[key := f"{entry['site']}, {entry['message']['kind']}"] += 1
            nbytes[key] += entry["bytes"]
            fields.setdefault(key, {}).update(entry["message"]["body"])
    rows = {key: "".join(f"\n  {name}: {json.dumps(value)}" for name, value in fields[key].items()) for key in fields}
    return "\n".join(f"{key}: {counts[key]:,} sent, {nbytes[key]:,} bytes{rows[key]}" for key in rows)
