"""Who holds which samples, and which of them are set aside."""

from plfed.data.partitions.rules import IID, Dirichlet, Natural, Partition, Samples, Shards

__all__ = ["IID", "Dirichlet", "Natural", "Partition", "Samples", "Shards"]
