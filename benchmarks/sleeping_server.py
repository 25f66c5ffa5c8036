"""The `mcn` command of any version, with a CPU runtime that only sleeps. overhead.py starts it.

python benchmarks/sleeping_server.py ENTRY_POINT serve [OPTION...]
"""

import pkgutil
import sys
import time
from collections.abc import Sequence
from typing import Any

try:
    from mcn.model.runtime.openvino.runtime import CpuRuntime
except ImportError:  # version 0.1.0
    from mcn.model.runtime.cpu import CpuRuntime

SLEEP_S = 0.003
run_network, real_outputs = CpuRuntime.run, []


def sleep_and_repeat_output(runtime: CpuRuntime, windows: Sequence[Any]) -> list[Any]:
    """Return the network's output for the first window after the warm-up, whatever the input."""
    if len(real_outputs) < 2:
        real_outputs.extend(run_network(runtime, windows[:1]))
    time.sleep(SLEEP_S)
    return real_outputs[-1:] * len(windows)


# A spawned inference process imports this module too.
CpuRuntime.run, CpuRuntime.max_batch = sleep_and_repeat_output, 8

if __name__ == "__main__":
    pkgutil.resolve_name(sys.argv.pop(1))()
