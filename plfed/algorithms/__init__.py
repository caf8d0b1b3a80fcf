"""The algorithms, the rules that combine updates, and what a new algorithm is made of."""

from plfed.algorithms.apfl import APFL
from plfed.algorithms.averaging import Averaging, ServerOptimizer, apply_optimizer, shared_part, without_buffers
from plfed.algorithms.ditto import Ditto
from plfed.algorithms.fedavg import FedAvg, FedAvgClient
from plfed.algorithms.fedavg_ft import FedAvgFT, FineTuningClient
from plfed.algorithms.fedbabu import FedBABU
from plfed.algorithms.fedbn import FedBN
from plfed.algorithms.fedcr import FedCR
from plfed.algorithms.feddyn import FedDyn
from plfed.algorithms.fedmtl import FedMTL
from plfed.algorithms.fedper import FedPer, SplitClient
from plfed.algorithms.fedprox import FedProx
from plfed.algorithms.fedrep import FedRep
from plfed.algorithms.fpfc import FPFC
from plfed.algorithms.l2sgd import L2SGD
from plfed.algorithms.lg_fedavg import LGFedAvg
from plfed.algorithms.linear_fedrep import LinearFedRep
from plfed.algorithms.local import Local, LocalClient
from plfed.algorithms.per_fedavg import PerFedAvg
from plfed.algorithms.pfedmac import PFedMac
from plfed.algorithms.pfedme import PFedMe, PFedMeClient, check_inner_step
from plfed.algorithms.pooled import Pooled
from plfed.algorithms.proxskip import ProxSkip
from plfed.algorithms.reducers import Clipped, KNorm, Krum, Mean, Median, MultiKrum, Reducer, TrimmedMean, Updates
from plfed.algorithms.scaffold import SCAFFOLD
from plfed.checks import check_choice, check_count, check_positive, check_range
from plfed.protocol import (
    Aggregator,
    Algorithm,
    Amount,
    Batch,
    ClientCallback,
    Cohort,
    Configured,
    Evaluation,
    ModelPass,
    Objective,
    Part,
    PartLike,
    PredictionRule,
    RuledWeights,
    Server,
    State,
    Task,
    Uploads,
    Weights,
    Work,
    average,
    load_client_state,
)

__all__ = [
    "APFL",
    "FPFC",
    "L2SGD",
    "SCAFFOLD",
    "Aggregator",
    "Algorithm",
    "Amount",
    "Averaging",
    "Batch",
    "ClientCallback",
    "Clipped",
    "Cohort",
    "Configured",
    "Ditto",
    "Evaluation",
    "FedAvg",
    "FedAvgClient",
    "FedAvgFT",
    "FedBABU",
    "FedBN",
    "FedCR",
    "FedDyn",
    "FedMTL",
    "FedPer",
    "FedProx",
    "FedRep",
    "FineTuningClient",
    "KNorm",
    "Krum",
    "LGFedAvg",
    "LinearFedRep",
    "Local",
    "LocalClient",
    "Mean",
    "Median",
    "ModelPass",
    "MultiKrum",
    "Objective",
    "PFedMac",
    "PFedMe",
    "PFedMeClient",
    "Part",
    "PartLike",
    "PerFedAvg",
    "Pooled",
    "PredictionRule",
    "ProxSkip",
    "Reducer",
    "RuledWeights",
    "Server",
    "ServerOptimizer",
    "SplitClient",
    "State",
    "Task",
    "TrimmedMean",
    "Updates",
    "Uploads",
    "Weights",
    "Work",
    "apply_optimizer",
    "average",
    "check_choice",
    "check_count",
    "check_inner_step",
    "check_positive",
    "check_range",
    "load_client_state",
    "shared_part",
    "without_buffers",
]
