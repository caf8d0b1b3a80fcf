import sys

import pytest

from tests.cluster import jobs

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Six rounds of Ditto in one process."""
    return jobs.ditto(6, tmp_path_factory.mktemp("unbroken"))
