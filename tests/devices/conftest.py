import sys

from tests.devices.simulated import AVAILABLE

collect_ignore_glob = [] if sys.platform == "linux" and AVAILABLE else ["test_simulated*.py"]
