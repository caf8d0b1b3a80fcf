"""Data sources and partitions."""

from plfed.data.datamodule import Clients, FederatedDataModule
from plfed.data.images import CIFAR10, CIFAR100, MNIST, Digits, FashionMNIST
from plfed.data.info import DataInfo
from plfed.data.inputs import Inputs
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import IID, Dirichlet, Natural, Partition, Samples, Shards

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "IID",
    "MNIST",
    "Clients",
    "DataInfo",
    "Digits",
    "Dirichlet",
    "FashionMNIST",
    "FederatedDataModule",
    "Inputs",
    "Natural",
    "Partition",
    "PartitionedDataModule",
    "Samples",
    "Shards",
]
