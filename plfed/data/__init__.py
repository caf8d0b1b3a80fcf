"""Data sources and partitions."""

from plfed.data.clients import Clients
from plfed.data.datamodule import FederatedDataModule
from plfed.data.info import DataInfo
from plfed.data.inputs import Inputs
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import IID, Dirichlet, Natural, Partition, Samples, Saved, Shards
from plfed.data.sources.arrays import LEAF, NPZ, PFLlib
from plfed.data.sources.folders import ImageFolder
from plfed.data.sources.hub import HuggingFace
from plfed.data.sources.images import CIFAR10, CIFAR100, FEMNIST, MNIST, Digits, FashionMNIST, FEMNISTLetters
from plfed.data.sources.synthetic import Synthetic, SyntheticClusters, SyntheticLinear
from plfed.data.sources.table import Table
from plfed.data.sources.texts import Sent140, Shakespeare

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "FEMNIST",
    "IID",
    "LEAF",
    "MNIST",
    "NPZ",
    "Clients",
    "DataInfo",
    "Digits",
    "Dirichlet",
    "FEMNISTLetters",
    "FashionMNIST",
    "FederatedDataModule",
    "HuggingFace",
    "ImageFolder",
    "Inputs",
    "Natural",
    "PFLlib",
    "Partition",
    "PartitionedDataModule",
    "Samples",
    "Saved",
    "Sent140",
    "Shakespeare",
    "Shards",
    "Synthetic",
    "SyntheticClusters",
    "SyntheticLinear",
    "Table",
]
