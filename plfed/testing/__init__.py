"""Checks that an algorithm behaves as every built-in one does. They need no test framework.

Example::

    from plfed.testing import check_algorithm

    check_algorithm(lambda: MyAlgorithm(mu=0.1))
"""

from plfed.testing.conformance import Conformance, check_algorithm, check_ranks

__all__ = ["Conformance", "check_algorithm", "check_ranks"]
