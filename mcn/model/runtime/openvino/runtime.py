"""OpenVINO on a CPU."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mcn.model.errors import ModelError
from mcn.model.modelfile import FEATURES, ModelFile
from mcn.model.runtime.activation_ranges import read_ranges
from mcn.model.runtime.base import NetworkInput, NetworkOutput, warm_up_runtime
from mcn.model.runtime.openvino import cpu_features
from mcn.model.runtime.openvino.compilation import compile_stages, load_stages
from mcn.model.runtime.token_cache import IMAGE_FRAMES, IMAGE_TOKENS, OverlappingInput, TokenCache
from mcn.model.storage.cache import get_cached_file
from mcn.model.storage.files import compute_digest

# A compiled graph depends on this package's code, which can change while the version number does not.
_SOURCE_DIGESTS = [compute_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


class CpuRuntime:
    max_batch = 1  # One window keeps the cores busy, and a fixed shape compiles to the fastest code.

    def __init__(self, file: ModelFile, precision: str, threads: int, outputs: Sequence[str]) -> None:
        precision = _resolve_precision(precision, file)
        self.spec, self.version, self.device = file.spec, file.digest[:8], f"cpu (OpenVINO, {precision})"
        self.path, self.threads = file.path, threads
        self.output_names, self._lock = outputs, threading.Lock()
        key = (file.digest, precision, outputs, _SOURCE_DIGESTS, cpu_features.get_platform_identity())
        entry = get_cached_file(key, ".zip", lambda: compile_stages(file, precision, outputs))
        *self._encoders, self._heads = load_stages(entry, threads)
        self.token_cache = TokenCache()
        warm_up_runtime(self, [1])

    def run(self, windows: Sequence[NetworkInput]) -> list[NetworkOutput]:
        with self._lock:
            groups = groupby(windows, lambda window: id(window.frames))
            return [output for _, group in groups for output in self._run_group(group)]

    def _run_group(self, same_frames: Iterable[NetworkInput]) -> Iterator[NetworkOutput]:
        inputs: dict[str, NDArray[Any]] = {}
        for window in same_frames:
            inputs |= {name: array[np.newaxis] for name, array in window._asdict().items()}
            if self._encoders and FEATURES not in inputs:
                inputs[FEATURES] = self._encode(inputs, isinstance(window, OverlappingInput))
            results = self._heads.infer(inputs, share_inputs=True)
            yield NetworkOutput(**{name: results[index][0] for index, name in enumerate(self.output_names)})

    def _encode(self, inputs: dict[str, NDArray[Any]], reuse_tokens: bool) -> NDArray[Any]:
        """Return `features`. An image encoder that is a stage of its own runs on one frame at a time."""
        *image_stages, encoder = self._encoders
        if image_stages:
            selector, image_encoder = image_stages

            def encode_frame(frame: NDArray[Any]) -> NDArray[Any]:
                return image_encoder.infer({IMAGE_FRAMES: frame[np.newaxis, np.newaxis]})[0]

            frames, tokens = selector.infer(inputs, share_inputs=True, share_outputs=True)[0][0], []
            for index, frame in enumerate(frames):
                if reuse_tokens:
                    tokens.append(self.token_cache.get_tokens(frame, encode_frame))
                else:  # Every frame of an image's window is the same.
                    is_repeated = index and np.array_equal(frame, frames[index - 1])
                    tokens.append(tokens[-1] if is_repeated else encode_frame(frame))
            inputs = inputs | {IMAGE_TOKENS: np.concatenate(tokens, axis=2)}
        return encoder.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _resolve_precision(precision: str, file: ModelFile) -> str:
    restrictions = {  # from the fastest precision to the slowest
        "int8": (not cpu_features.has_int8() and "it does not work on this processor")
        or (not read_ranges(file.model) and f"{file.path} holds no activation ranges"),
        "bf16": not cpu_features.has_bf16() and "this processor has no bf16 instructions",
        "fp32": False,
    }
    if precision == "auto":
        return next(name for name, restriction in restrictions.items() if not restriction)
    if restriction := restrictions.get(precision, "a CPU runs int8, bf16 or fp32"):
        raise ModelError(f"Precision {precision} cannot be used: {restriction}. Use precision auto.")
    return precision
