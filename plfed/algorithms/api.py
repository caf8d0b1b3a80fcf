"""All of the engine that an algorithm uses. ``plfed.algorithms`` makes each of these names public."""

from plfed.core.algorithm import Aggregator, Algorithm, ClientCallback
from plfed.core.batches import Amount, Batch, Work
from plfed.core.lora import LoraLayer, lora_layers
from plfed.core.messages import Task
from plfed.core.uploads import Uploads, average
from plfed.core.weights import Part, PartLike, State, Weights
from plfed.server.server import Server
from plfed.site.cohort import Cohort
from plfed.training.module.rules import ModelPass, PredictionRule, RuledWeights, load_client_state
from plfed.training.objective import Evaluation, Objective
from plfed.utils.configured import Configured
