"""The algorithms, the rules that combine updates, and what a new algorithm is made of."""

from plfed.algorithms.apfl import APFL
from plfed.algorithms.api import Aggregator, Algorithm, Amount, Batch, ClientCallback, Cohort, Server, Work
from plfed.algorithms.averaging import (
    Averaging,
    FedAvgClient,
    ServerOptimizer,
    apply_optimizer,
    put_rows,
    shared_part,
    stack_models,
    without_buffers,
)
from plfed.algorithms.cfl import CFL
from plfed.algorithms.ditto import Ditto
from plfed.algorithms.fedala import FedALA
from plfed.algorithms.fedamp import FedAMP
from plfed.algorithms.fedavg import FedAvg
from plfed.algorithms.fedavg_ft import FedAvgFT, FineTuningClient
from plfed.algorithms.fedbabu import FedBABU
from plfed.algorithms.fedbn import FedBN
from plfed.algorithms.fedcp import FedCP
from plfed.algorithms.fedcr import FedCR
from plfed.algorithms.feddpa import FedDPA
from plfed.algorithms.feddyn import FedDyn
from plfed.algorithms.fedem import FedEM
from plfed.algorithms.fedex_lora import FedExLoRA
from plfed.algorithms.fedfomo import FedFomo
from plfed.algorithms.fedgh import FedGH
from plfed.algorithms.fedlc import FedLC
from plfed.algorithms.fedmtl import FedMTL
from plfed.algorithms.fednova import FedNova
from plfed.algorithms.fedpac import FedPAC
from plfed.algorithms.fedper import FedPer, SplitClient
from plfed.algorithms.fedproto import FD, FedProto, FedTGP, alignment, no_prototypes, update_prototypes
from plfed.algorithms.fedprox import FedProx
from plfed.algorithms.fedrep import FedRep
from plfed.algorithms.fedrod import FedRoD
from plfed.algorithms.fenda import FENDA
from plfed.algorithms.flexlora import FlexLoRA
from plfed.algorithms.fml import FML
from plfed.algorithms.fpfc import FPFC
from plfed.algorithms.gpfl import GPFL
from plfed.algorithms.ifca import IFCA, best_model, starting_models
from plfed.algorithms.knn_per import KNNPer
from plfed.algorithms.l2sgd import L2SGD
from plfed.algorithms.lg_fedavg import LGFedAvg
from plfed.algorithms.linear_fedrep import LinearFedRep
from plfed.algorithms.local import Local, LocalClient
from plfed.algorithms.moon import MOON
from plfed.algorithms.mrmtl import MRMTL
from plfed.algorithms.outputs import Evaluation, ModelPass, Objective, PredictionRule, RuledWeights, load_client_state
from plfed.algorithms.paired import FedKD, FedMRL
from plfed.algorithms.per_fedavg import PerFedAvg
from plfed.algorithms.pfedhn import PFedHN
from plfed.algorithms.pfedmac import PFedMac
from plfed.algorithms.pfedme import PFedMe, PFedMeClient, check_inner_step
from plfed.algorithms.pooled import Pooled
from plfed.algorithms.proxskip import ProxSkip
from plfed.algorithms.qfedavg import QFedAvg
from plfed.algorithms.reducers import Clipped, KNorm, Krum, Mean, Median, MultiKrum, Reducer, TrimmedMean, Updates
from plfed.algorithms.scaffold import SCAFFOLD
from plfed.core.lora import LoraLayer, lora_layers
from plfed.core.messages import Task
from plfed.core.uploads import Uploads, average
from plfed.core.weights import Part, PartLike, State, Weights
from plfed.utils.checks import check_choice, check_count, check_positive, check_range
from plfed.utils.configured import Configured

__all__ = [
    "APFL",
    "CFL",
    "FD",
    "FENDA",
    "FML",
    "FPFC",
    "GPFL",
    "IFCA",
    "L2SGD",
    "MOON",
    "MRMTL",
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
    "FedALA",
    "FedAMP",
    "FedAvg",
    "FedAvgClient",
    "FedAvgFT",
    "FedBABU",
    "FedBN",
    "FedCP",
    "FedCR",
    "FedDPA",
    "FedDyn",
    "FedEM",
    "FedExLoRA",
    "FedFomo",
    "FedGH",
    "FedKD",
    "FedLC",
    "FedMRL",
    "FedMTL",
    "FedNova",
    "FedPAC",
    "FedPer",
    "FedProto",
    "FedProx",
    "FedRep",
    "FedRoD",
    "FedTGP",
    "FineTuningClient",
    "FlexLoRA",
    "KNNPer",
    "KNorm",
    "Krum",
    "LGFedAvg",
    "LinearFedRep",
    "Local",
    "LocalClient",
    "LoraLayer",
    "Mean",
    "Median",
    "ModelPass",
    "MultiKrum",
    "Objective",
    "PFedHN",
    "PFedMac",
    "PFedMe",
    "PFedMeClient",
    "Part",
    "PartLike",
    "PerFedAvg",
    "Pooled",
    "PredictionRule",
    "ProxSkip",
    "QFedAvg",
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
    "alignment",
    "apply_optimizer",
    "average",
    "best_model",
    "check_choice",
    "check_count",
    "check_inner_step",
    "check_positive",
    "check_range",
    "load_client_state",
    "lora_layers",
    "no_prototypes",
    "put_rows",
    "shared_part",
    "stack_models",
    "starting_models",
    "update_prototypes",
    "without_buffers",
]
