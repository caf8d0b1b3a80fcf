"""All of the engine that an algorithm uses. ``plfed.algorithms`` makes each of these names public."""

from plfed.configured import Configured
from plfed.engine.execution.batches import Amount, Batch, Work
from plfed.engine.execution.objective import Evaluation, Objective
from plfed.engine.federation.algorithm import Aggregator, Algorithm, ClientCallback
from plfed.engine.federation.cohort import Cohort
from plfed.engine.federation.server import Server
from plfed.engine.federation.task import Task
from plfed.engine.federation.uploads import Uploads, average
from plfed.engine.model.lora import LoraLayer, lora_layers
from plfed.engine.model.rules import ModelPass, PredictionRule, RuledWeights, load_client_state
from plfed.engine.model.weights import Part, PartLike, State, Weights
