"""Ready client modules, and wrappers that make a client module of any network."""

from plfed.models.cnn import CNN
from plfed.models.dense import MLP, Linear
from plfed.models.fedcp import FedCPModel
from plfed.models.fenda import FENDAModel
from plfed.models.gaussian import GaussianHead, GaussianModel
from plfed.models.gpfl import GPFLModel
from plfed.models.group import FedKDModel, FedMRLModel, ModelGroup, PairedModel, PooledModel
from plfed.models.lstm import LSTM
from plfed.models.pretrained.timm_model import TimmModel
from plfed.models.pretrained.transformers_model import TransformersModel
from plfed.models.split import SplitModel
from plfed.models.vision import TorchvisionModel

__all__ = [
    "CNN",
    "LSTM",
    "MLP",
    "FENDAModel",
    "FedCPModel",
    "FedKDModel",
    "FedMRLModel",
    "GPFLModel",
    "GaussianHead",
    "GaussianModel",
    "Linear",
    "ModelGroup",
    "PairedModel",
    "PooledModel",
    "SplitModel",
    "TimmModel",
    "TorchvisionModel",
    "TransformersModel",
]
