from plfed import algorithms

ALGORITHMS = [
    kind
    for kind in map(vars(algorithms).get, algorithms.__all__)
    if isinstance(kind, type) and issubclass(kind, algorithms.Algorithm) and kind is not algorithms.Algorithm
]
