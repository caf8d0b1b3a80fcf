"""What a server and its sites send, as JSON and safetensors, the record of it, and what they must first agree on."""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plfed.backends.group import is_group
from plfed.backends.simulation import Simulation
from plfed.core.packing import pack, unpack
from plfed.data import FederatedDataModule, Natural
from plfed.data.clients import take
from plfed.data.samples.contents import fingerprint
from plfed.runs.identity import identify
from plfed.training.loader import map_inputs
from plfed.utils.internals import tree_leaves, tree_map, tree_map_only

SERVER, JOINED, LEFT, OVERSIZED = "server", "joined", "left", "oversized"
SENT, RECEIVED, FINISHED = "sent.jsonl", "received.jsonl", ".finished-{}"
RETURN_SECONDS = 15  # NVFlare tries to connect every ten seconds.
_FILES = ("root", "path", "dir", "file", "weights", "schema", "vocabulary")
_OWN = {  # How an end reads its files, and the machine that it runs on.
    *("client_column", "ignore_columns", "column_names", "missing_values", "encoding", "separator", "quoting"),
    *("decimal", "date_format", "sheet", "formats", "skip_notes", "num_workers", "prefetch_factor", "logger"),
    *("accelerator", "devices", "executor", "cohort_memory", "state_memory", "timeout", "enable_progress_bar"),
}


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


def common_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's values by dotted name, without paths and what else is each end's own."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        is_file = isinstance(value, str) and str(key).endswith(_FILES) and key != "class_path"
        if not (is_file or key in _OWN or value is None):
            name = f"{prefix}{key}".replace("init_args.", "")
            found |= common_settings(value, f"{name}.") if isinstance(value, dict) else {name: repr(value)}
    return found


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def contrast(ours: Mapping[str, Any], theirs: Mapping[str, Any], whose: str) -> str:
    """The first few differences, or no text."""
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)][:5]
    return "; ".join(f"{key} is {ours.get(key)!s:.200}, but {theirs.get(key)!s:.200} at {whose}" for key in keys)


def describe_model(simulation: Simulation) -> dict[str, Any]:
    identity, start = identify(simulation), fingerprint({"": list(simulation.model.layout.values().values())})
    return identity["fixed"]["model"] | {"base": identity["base"], "the digest of its initial weights": start}


def describe_data(data: FederatedDataModule) -> dict[str, Any]:
    """What the server needs to build and try the model: the ``task``, and zeros in the form of a ``sample``."""
    info, batch = data.info, take(next(iter(data.clients.train.values())), [0], data.collate_fn)
    if (undeclared := data.undeclared()) and getattr(data, "scaling", None) != "client":
        raise ValueError(f"All sites must encode alike, so {'; and '.join(undeclared.values())}.")
    if info.word_vectors is not None or not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(batch)):
        raise ValueError("Real sites take neither `vectors` nor raw texts. Give batches of tensors, such as token ids.")
    task = vars(info) | {"class_names": None}
    if (targets := info.targets) is not None:
        if targets.counted:
            raise ValueError("The model counts everyone's labels, which no site has. Give `class_weights` as numbers.")
        task["targets"] = {"shape": targets.shape, "indicators": vars(targets).get("indicators"), "counts": None}
    task["the digest of its encoding"] = digest(data.preprocessing() | {"clients": None})
    sample = tree_map(lambda leaf: torch.zeros_like(leaf[0]), map_inputs(batch, data.transform or torch.clone))
    return {"task": task, "sample": sample}


def refuse_simulated(parts: Any, skips: bool = False) -> None:
    model, data, _, trainer = parts
    options, partition = trainer._options, getattr(data, "partition", Natural())
    is_sampled = skips or options.participation < 1 or options.clients_per_round
    found = {
        "`corruption` or `dropout_rate`": options.corruption or options.dropout_rate,
        "a `partition`": type(partition) is not Natural or partition.num_clients,
        "`label_groups` or `new_clients`": getattr(data, "label_groups", 1) > 1 or data.new_clients,
        "unlike models, ranks or columns": is_group(model, data),
        "ClientPrivacy": options.privacy and options.privacy.hides_clients,
        "SamplePrivacy, unless every site is in every round": options.privacy and is_sampled,
        "no checkpoints, or no rounds": not trainer.enable_checkpointing or not trainer.max_rounds,
        "more than one of `devices` at an end": trainer.fabric.world_size > 1,
    }
    if what := next((name for name, holds in found.items() if holds), None):
        raise ValueError(f"Real sites cannot run with {what}. Change that, or simulate it with `plfed fit`.")
