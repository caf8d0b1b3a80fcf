"""The engine that algorithms use, beside ``outputs.py``. ``plfed.algorithms`` makes each of these names public."""

from plfed.core.algorithm import Aggregator, Algorithm, ClientCallback
from plfed.core.batches import Amount, Batch, Work
from plfed.core.lora import lora_layers
from plfed.core.uploads import Uploads, average
from plfed.core.weights import Part, PartLike, State, Weights
from plfed.server.server import Server
from plfed.site.cohort import Cohort
