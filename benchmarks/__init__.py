"""Speed and memory, measured beside the peers and the usual methods. `make bench` runs them."""

import sys
from pathlib import Path

# The tests' throwaway servers and Oban, and the workload that the peers' environment imports by itself.
sys.path += [
    str(Path(__file__).parents[1] / name) for name in ("tests", "tests/transfer/sources", "benchmarks/contenders")
]
