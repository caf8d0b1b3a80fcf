"""``classes.csv``: how many training samples of each class every client holds."""

from collections import Counter
from pathlib import Path

from plfed.data import FederatedDataModule, PartitionedDataModule
from plfed.data.clients import tensor_rows
from plfed.data.samples.labels import TargetReader
from plfed.runs.csv_files import csv_text
from plfed.utils.atomic import replace_file

CLASSES = "classes.csv"


def write_class_counts(data: FederatedDataModule, folder: Path) -> None:
    """Write the file, if the targets are classes that can be counted without loading every input."""
    datasets, read = data.clients.train, data.target_reader()
    if isinstance(data, PartitionedDataModule):
        cheap = hasattr(data, "samples") and data.samples[0].labels is not None
        read = TargetReader(data.collate_fn)  # The source's own labels, for which no image is decoded.
    else:
        rows = [tensor_rows(dataset) for dataset in datasets.values()]
        cheap = data.collate_fn is None and all(own and own.keys is None and len(own.columns) > 1 for own in rows)
    if not cheap or data.info.num_classes is None:
        return
    names = dict(enumerate(data.info.class_names or ()))
    counts = [
        {"client": client, "class": names.get(label, label), "samples": count}
        for client, dataset in datasets.items()
        for label, count in sorted(Counter(read(dataset).long().tolist()).items())
    ]
    replace_file(folder / CLASSES, csv_text(counts, ["client", "class", "samples"]))
