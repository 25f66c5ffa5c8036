"""Runs `mcn serve` with a runtime that accepts batches and injects the faults that files in $FAULTS name.

With $FAKE_GPUS, the server finds those GPUs, and each records its use in that directory.
"""

import os
import time
from pathlib import Path

import mcn.model.runtime
from mcn.cli.main import app
from mcn.model.runtime import open_runtime
from mcn.service import server


class FaultyRuntime:
    max_batch = 4

    def __init__(self, model, device, **kwargs):
        self._gpu = None
        self._runtime, self._directory = (
            open_runtime(model, "cpu", **kwargs),
            Path(os.environ["FAULTS"]),
        )
        if os.environ.get("FAKE_GPUS"):
            self.device, self._gpu = "cuda (fake)", os.environ["CUDA_VISIBLE_DEVICES"]

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def run(self, windows):
        while (self._directory / "hold").exists():
            (self._directory / "held").touch()
            time.sleep(0.01)
        if (self._directory / "fail").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if self._gpu:
            (self._directory / f"ran-on-{self._gpu}").touch()
        has_blue = any(window.frames[0, -1, 0].argmax() == 2 for window in windows)
        if has_blue and (self._directory / "fail-on-blue").exists():
            raise RuntimeError("blue")
        return self._runtime.run(windows)


# A spawned inference process imports this module too, before the service's modules.
mcn.model.runtime.open_runtime = FaultyRuntime
if gpus := os.environ.get("FAKE_GPUS"):
    server.list_gpus = gpus.split

if __name__ == "__main__":
    app()
