"""Small data whose samples can be told apart."""

import json

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data import PartitionedDataModule, Samples

TEST_OFFSET = 1_000_000


class Tagged(PartitionedDataModule):
    """Each input is its own row number; those of the official test set start at ``TEST_OFFSET``."""

    def __init__(self, labels, test_labels=None, owners=None, test_owners=None, **kwargs):
        super().__init__(**kwargs)
        self.parts = [(labels, owners, 0), (test_labels, test_owners, TEST_OFFSET)]

    def load_samples(self):
        def part(labels, owners, offset):
            labels = np.asarray(labels, dtype=np.int64)
            tags = offset + torch.arange(len(labels)).view(-1, 1)
            return Samples(TensorDataset(tags, torch.from_numpy(labels)), labels, owners)

        return tuple(None if given[0] is None else part(*given) for given in self.parts)


def ready(data, seed=0):
    data.seed = seed
    data.prepare_data()
    data.setup()
    return data


def columns(dataset):
    """A dataset's inputs and targets, read sample by sample as a ``DataLoader`` would."""
    return torch.utils.data.default_collate([dataset[row] for row in range(len(dataset))])


def tags(datasets):
    return {client: columns(dataset)[0].flatten().tolist() for client, dataset in datasets.items()}


def all_tags(*splits):
    return sorted(tag for split in splits for held in tags(split).values() for tag in held)


def write_leaf(file, users):
    """``users`` maps an id to ``(x, y)``. The counts are wrong, as they are in some of LEAF's own files."""
    file.parent.mkdir(parents=True, exist_ok=True)
    user_data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    file.write_text(json.dumps({"users": list(users), "num_samples": [79] * len(users), "user_data": user_data}))
    return file


def write_parquet(file, images, image_column="image", **other_columns):
    """Images ``[N, H, W]`` or ``[N, H, W, 3]`` in the Hugging Face Hub's layout."""
    import io

    import pyarrow
    from PIL import Image
    from pyarrow import parquet

    cells = []
    for image in images:
        Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
        cells.append({"bytes": encoded.getvalue(), "path": None})
    file.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table({image_column: cells, **other_columns}), file)


class Exploit:
    """Unpickling this freely makes a folder called ``exploited``."""

    def __reduce__(self):
        import os

        return os.mkdir, ("exploited",)
