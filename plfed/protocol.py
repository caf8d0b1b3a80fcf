"""All of the engine that an algorithm uses. ``plfed.algorithms`` makes each of these names public."""

from plfed.configured import Configured
from plfed.engine.execution.batches import Batch, Work
from plfed.engine.federation.algorithm import Aggregator, Algorithm, ClientCallback
from plfed.engine.federation.cohort import Cohort
from plfed.engine.federation.server import Server
from plfed.engine.federation.uploads import Uploads, average
from plfed.engine.model.weights import Part, PartLike, State, Weights
