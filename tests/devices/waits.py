"""Lists the places where the host waits for a device more often as clients get more steps, or a cohort more clients.

python -m tests.devices.waits [WORKLOAD or ALGORITHM ...]
"""

import os
import sys
import tempfile
from collections import Counter

from plfed.callbacks import Callback
from plfed.testing.outcome import quietly
from tests.algorithms.test_conformance import SUITES
from tests.devices import simulated
from tests.devices.scenarios import WORKLOADS, run


class Counting(Callback):
    def on_round_start(self, trainer):
        simulated.waits.clear()

    def on_round_end(self, trainer, metrics):
        self.found = Counter(" < ".join(calls[:-4:-1]) for calls in simulated.waits)


def waits_of_a_round(name, clients, samples):
    """Where the host waited in the second round of a workload or an algorithm, and how often."""
    if name in WORKLOADS:
        run(name, clients, samples, callbacks=(counting := Counting()))
    else:
        SUITES[name]._fit(2, [samples] * clients, participation=1, callbacks=(counting := Counting()))
    return counting.found


def growth(name):
    """A round's waits, and the further ones with twice the steps and with twice the clients."""
    least = waits_of_a_round(name, 2, 4)
    found = {"round": least, "steps": waits_of_a_round(name, 2, 8) - least}
    if name != "looped":  # Which makes each client a cohort.
        found["clients"] = waits_of_a_round(name, 4, 4) - least
    return {kind: dict(places) for kind, places in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, simulated.in_use(), quietly():
        os.chdir(scratch)
        for workload in sys.argv[1:] or [*WORKLOADS, *SUITES]:
            waits = growth(workload)
            print(f"{workload}: {sum(waits.pop('round').values())} waits a round")
            for kind, places in waits.items():
                for place, count in places.items():
                    print(f"  {count} more with twice the {kind}: {place}")
