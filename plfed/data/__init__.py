"""Data sources and partitions."""

from plfed.data.datamodule import Clients, FederatedDataModule
from plfed.data.info import DataInfo

__all__ = ["Clients", "DataInfo", "FederatedDataModule"]
