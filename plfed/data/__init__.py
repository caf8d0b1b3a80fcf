"""Data sources and partitions."""

from plfed.data.datamodule import Clients, FederatedDataModule
from plfed.data.femnist import FEMNIST, FEMNISTLetters
from plfed.data.folders import ImageFolder
from plfed.data.hub import HuggingFace
from plfed.data.images import CIFAR10, CIFAR100, MNIST, Digits, FashionMNIST
from plfed.data.info import DataInfo
from plfed.data.inputs import Inputs
from plfed.data.leaf import LEAF
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import IID, Dirichlet, Natural, Partition, Samples, Shards
from plfed.data.pfllib import PFLlib
from plfed.data.saved import Saved
from plfed.data.sent140 import Sent140
from plfed.data.shakespeare import Shakespeare
from plfed.data.synthetic import Synthetic, SyntheticClusters, SyntheticLinear
from plfed.data.table import Table

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "FEMNIST",
    "IID",
    "LEAF",
    "MNIST",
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
