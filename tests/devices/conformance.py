"""Runs the whole conformance suite on the simulated device, for some algorithms or for all.

python -m tests.devices.conformance [ALGORITHM ...]
"""

import sys

from plfed.testing.outcome import require_same
from tests.algorithms.test_conformance import CHECKS, SUITES
from tests.devices import simulated


def equal_the_cpu(names):
    """The algorithms that fail on the device, or give something else than on the CPU, each with the reason."""
    simulated.install()
    faults, options = {}, {"rounds": 2, "sizes": (3, 8, 4, 4)}
    for name in names:
        expected = SUITES[name]._run(**options)
        try:
            with simulated.in_use():
                require_same(SUITES[name]._run(**options), expected, 1e-9, "{}")
        except Exception as error:
            faults[name] = repr(error)
    return faults


def conform(name):
    for check in CHECKS:
        getattr(SUITES[name], f"check_{check}")()


if __name__ == "__main__":
    for algorithm in sys.argv[1:] or SUITES:
        with simulated.in_use():
            conform(algorithm)
        print(f"{algorithm}: {equal_the_cpu([algorithm]).get(algorithm, 'conforms, and equals the CPU')}")
