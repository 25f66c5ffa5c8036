"""SigLIP 2 on a CPU or a GPU: embeds texts and images as unit vectors in one space."""

import math
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from mcn.model.modelfile import FEATURES
from mcn.model.pretrained.sources import SIGLIP2_BASE
from mcn.model.prompts.download import PromptsUnavailableError, SiglipFiles
from mcn.model.prompts.graphs import TowerGraph, build_image_graph, build_text_graph
from mcn.model.runtime.base import FloatArray

MAX_CACHED_TEXTS = 4096  # 3 KB each
IMAGE_COUNT = 2  # in each call of `embed_images`
_VOCABULARY = "text_model.embeddings.token_embedding.weight"

Tower = Callable[[FloatArray], FloatArray]


class Backend(NamedTuple):
    device: str  # "cpu" or "cuda"
    is_fp32: bool  # otherwise bf16 on a processor that has it, and fp16 on a GPU
    threads: int


class SiglipEncoder:
    """Threads may share an instance. The vocabulary table, half of the weights file, is never loaded."""

    def __init__(self, files: SiglipFiles, backend: Backend) -> None:
        self._weights_path = files.weights
        with self._open_weights() as file:
            read_weight = file.get_tensor
            text_length, self._width = read_weight("text_model.embeddings.position_embedding.weight").shape
            self._grid_size = math.isqrt(
                len(read_weight("vision_model.embeddings.position_embedding.weight"))
            )
            self._patch_size = read_weight("vision_model.embeddings.patch_embedding.weight").shape[-1]
            self._tokenizer = _load_tokenizer(files.tokenizer, text_length)
            text_depth, image_depth = _count_layers(file, "text_model"), _count_layers(file, "vision_model")
            self._text_tower = compile_tower(build_text_graph(read_weight, text_depth), backend)
            self._image_tower = compile_tower(
                build_image_graph(read_weight, image_depth, IMAGE_COUNT), backend
            )
        self._text_lock, self._image_lock = threading.Lock(), threading.Lock()
        self._embed_cached_text = lru_cache(MAX_CACHED_TEXTS)(self._embed_text)

    def embed_images(self, images: Sequence[NDArray[np.uint8]]) -> FloatArray:
        """Returns (IMAGE_COUNT, width) for RGB images of any size, which are stretched to a square."""
        patches = np.stack([self._split_patches(image) for image in images])
        with self._image_lock:
            return normalize_rows(self._image_tower(patches))

    def embed_texts(self, texts: Sequence[str]) -> FloatArray:
        """Returns (texts, width). SigLIP was trained on lower case, so case is ignored."""
        embeddings = [self._embed_cached_text(unicodedata.normalize("NFC", text.lower())) for text in texts]
        return np.array(embeddings, np.float32).reshape(len(texts), self._width)

    def _embed_text(self, text: str) -> FloatArray:
        with self._text_lock:
            token_ids = self._tokenizer.encode(text).ids
            with self._open_weights() as file:
                table = file.get_slice(_VOCABULARY)
                rows = {token_id: table[token_id : token_id + 1] for token_id in set(token_ids)}
            return normalize_rows(
                self._text_tower(np.stack([rows[token_id] for token_id in token_ids], axis=1))
            )[0]

    def _split_patches(self, image: NDArray[np.uint8]) -> FloatArray:
        grid_size, side = self._grid_size, self._grid_size * self._patch_size
        interpolation = cv2.INTER_AREA if min(image.shape[:2]) > side else cv2.INTER_CUBIC
        pixels = (
            np.asarray(cv2.resize(image, (side, side), interpolation=interpolation), np.float32) / 127.5 - 1
        )
        patches = pixels.reshape(grid_size, self._patch_size, grid_size, self._patch_size, 3)
        return patches.transpose(0, 2, 4, 1, 3).reshape(grid_size**2, -1)

    @contextmanager
    def _open_weights(self) -> Iterator[Any]:
        try:
            with safe_open(self._weights_path, "numpy") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise PromptsUnavailableError(
                f"{self._weights_path} cannot be read as {SIGLIP2_BASE.repository} at revision "
                f"{SIGLIP2_BASE.revision}. Replace it with a fresh copy. The cause: {error}"
            ) from error


def compile_tower(graph: TowerGraph, backend: Backend) -> Tower:
    """Returns a function that runs `graph`. It is not thread-safe."""
    if backend.device == "cuda":
        from mcn.model.runtime.cuda.session import CudaSession

        graph.model.graph.initializer.extend(
            map(numpy_helper.from_array, graph.matrices.values(), graph.matrices)
        )
        session = CudaSession(graph.model, [FEATURES], "fp32" if backend.is_fp32 else "fp16", backend.threads)
        return lambda tokens: session.run({"tokens": tokens})[FEATURES]

    from mcn.model.runtime.openvino.cpu_features import get_core, has_bf16
    from mcn.model.runtime.openvino.graph_cuts import bind_inputs

    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16() and not backend.is_fp32 else "f32",
        "INFERENCE_NUM_THREADS": backend.threads,
        "ENABLE_CPU_PINNING": False,
    }
    for name, matrix in graph.matrices.items():
        graph.model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, matrix.shape))
    model = bind_inputs(get_core().read_model(graph.model.SerializeToString()), graph.matrices)
    request = get_core().compile_model(model, "CPU", config).create_infer_request()
    return lambda tokens: request.infer([tokens])[0]


def normalize_rows(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _load_tokenizer(path: Path, length: int) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise PromptsUnavailableError(f"{path} cannot be read as a tokenizer: {error}.") from error
    tokenizer.enable_padding(length=length)  # The tower pools the last position, which is padding.
    tokenizer.enable_truncation(length)
    tokenizer.encode_special_tokens = True  # "<eos>" in a prompt is text.
    return tokenizer


def _count_layers(file: Any, tower: str) -> int:
    keys = file.keys()
    return sum(key.startswith(tower) and key.endswith("layer_norm1.weight") for key in keys)
