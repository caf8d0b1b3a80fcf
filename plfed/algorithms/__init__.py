"""The algorithms, the rules that combine updates, and what a new algorithm is made of."""

from plfed.algorithms.apfl import APFL
from plfed.algorithms.averaging import Averaging
from plfed.algorithms.ditto import Ditto
from plfed.algorithms.fedavg import FedAvg
from plfed.algorithms.fedavg_ft import FedAvgFT
from plfed.algorithms.fedbabu import FedBABU
from plfed.algorithms.fedbn import FedBN
from plfed.algorithms.fedcr import FedCR
from plfed.algorithms.feddyn import FedDyn
from plfed.algorithms.fedmtl import FedMTL
from plfed.algorithms.fedper import FedPer
from plfed.algorithms.fedprox import FedProx
from plfed.algorithms.fedrep import FedRep
from plfed.algorithms.fpfc import FPFC
from plfed.algorithms.l2sgd import L2SGD
from plfed.algorithms.lg_fedavg import LGFedAvg
from plfed.algorithms.linear_fedrep import LinearFedRep
from plfed.algorithms.local import Local
from plfed.algorithms.per_fedavg import PerFedAvg
from plfed.algorithms.pfedmac import PFedMac
from plfed.algorithms.pfedme import PFedMe
from plfed.algorithms.proxskip import ProxSkip
from plfed.algorithms.reducers import Clipped, KNorm, Krum, Mean, Median, MultiKrum, Reducer, TrimmedMean, Updates
from plfed.algorithms.scaffold import SCAFFOLD
from plfed.engine.batches import Batch, Work
from plfed.engine.cohort import Cohort
from plfed.engine.protocol import Aggregator, Algorithm, ClientCallback
from plfed.engine.server import Server
from plfed.engine.uploads import Uploads
from plfed.engine.weights import State, Weights

__all__ = [
    "APFL",
    "FPFC",
    "L2SGD",
    "SCAFFOLD",
    "Aggregator",
    "Algorithm",
    "Averaging",
    "Batch",
    "ClientCallback",
    "Clipped",
    "Cohort",
    "Ditto",
    "FedAvg",
    "FedAvgFT",
    "FedBABU",
    "FedBN",
    "FedCR",
    "FedDyn",
    "FedMTL",
    "FedPer",
    "FedProx",
    "FedRep",
    "KNorm",
    "Krum",
    "LGFedAvg",
    "LinearFedRep",
    "Local",
    "Mean",
    "Median",
    "MultiKrum",
    "PFedMac",
    "PFedMe",
    "PerFedAvg",
    "ProxSkip",
    "Reducer",
    "Server",
    "State",
    "TrimmedMean",
    "Updates",
    "Uploads",
    "Weights",
    "Work",
]
