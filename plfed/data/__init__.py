"""Data sources and partitions."""

from plfed.data.clients import Clients
from plfed.data.datamodule import FederatedDataModule
from plfed.data.info import DataInfo
from plfed.data.inputs import Inputs
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import IID, Dirichlet, Natural, Partition, Samples, Shards
from plfed.data.partitions.saved import Saved
from plfed.data.sources.femnist import FEMNIST, FEMNISTLetters
from plfed.data.sources.folders import ImageFolder
from plfed.data.sources.hub import HuggingFace
from plfed.data.sources.images import CIFAR10, CIFAR100, MNIST, Digits, FashionMNIST
from plfed.data.sources.leaf import LEAF
from plfed.data.sources.npz import NPZ
from plfed.data.sources.pfllib import PFLlib
from plfed.data.sources.sent140 import Sent140
from plfed.data.sources.shakespeare import Shakespeare
from plfed.data.sources.synthetic import Synthetic, SyntheticClusters, SyntheticLinear
from plfed.data.sources.table import Table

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
