from plfed import algorithms, models

# These need a model with adapters, and are tested with the pretrained models.
ON_ADAPTERS = [algorithms.FedExLoRA, algorithms.FedDPA, algorithms.FlexLoRA]
ALGORITHMS = [
    kind
    for kind in map(vars(algorithms).get, algorithms.__all__)
    if isinstance(kind, type) and issubclass(kind, algorithms.Algorithm)
    if kind not in (algorithms.Algorithm, *ON_ADAPTERS)
]
AROUND = {algorithms.GPFL: models.GPFLModel, algorithms.FedCP: models.FedCPModel, algorithms.FENDA: models.FENDAModel}
AROUND |= {algorithms.FedKD: models.FedKDModel, algorithms.FedMRL: models.FedMRLModel}
