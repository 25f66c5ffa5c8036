"""Measures prompts on EGTEA's labels, on everyday activities, and where no prompt fits.

    python benchmarks/prompts.py DATA [--model NAME_OR_FILE] [--only egtea everyday time]

DATA holds clips/, kitchen/, recordings/ and videos/. Every figure is for single windows, without measured
gaze. Embeddings are cached in --cache. Another model reuses the image embeddings, and so the gaze regions of
the model that filled the cache: name an empty directory to measure its own.

everyday-labels.csv is model-labelled, from one frame a second.
"""

import argparse
import csv
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from mcn.model.errors import InputError
from mcn.model.inference.sources import open_source
from mcn.model.inference.windowing import read_windows
from mcn.model.options import PredictionOptions
from mcn.model.prompts import apply_prompts, scoring
from mcn.model.prompts.runtime import load_encoder
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import FloatArray, NetworkInput, NetworkOutput, Runtime, create_dummy_input
from mcn.model.storage.files import compute_digest, get_cache_directory, write_atomically

LABELS_PATH = Path(__file__).with_name("everyday-labels.csv")
VALIDATION_WEARER = "OP02"
CHOICE_COUNT = 8
SECTIONS = ("time", "everyday", "egtea")


class CachedEmbedder:
    """Computes what the prompts' runtime does, but stores each part on disk."""

    def __init__(self, model: str, directory: Path, threads: int | None) -> None:
        self.runtime, self._directory = open_runtime(model, threads=threads), directory

    def embed_texts(self, texts: Sequence[str]) -> FloatArray:
        return np.stack([self._embed_text(text) for text in texts])

    def embed_window(self, path: Path, start_s: float | None) -> FloatArray:
        """Embeds the second from `start_s`, or else the middle second."""
        spec, name = self.runtime.spec, f"{path.parent.name}/{path.name}"

        @cache
        def run_model() -> tuple[NetworkInput, NetworkOutput]:
            with open_source(path, None) as video:
                from_s = max(video.duration_s / 2 - 0.5, 0) if start_s is None else start_s
                frames = next(read_windows(video, spec.geometry, from_s, from_s + 1)).frames
            window = NetworkInput.from_frames(frames, len(spec.labels))
            return window, self.runtime.run([window])[0]

        def embed_views() -> FloatArray:
            return load_encoder(self.runtime).embed_images(scoring.select_views(spec, *run_model()))

        views = self._get_array(("views", name, start_s, scoring.CROP_FRACTIONS), embed_views)
        key = (self.runtime.version, name, start_s, scoring.UNIFORM_FRACTION)
        words = self._get_array(key, lambda: scoring.compute_word_evidence(run_model()[1]))
        return np.concatenate([views.mean(axis=0), words])

    def create_scorer(self, prompts: Sequence[str]) -> scoring.PromptScorer:
        return scoring.PromptScorer.from_prompts(self, self.runtime.spec, prompts)

    def _embed_text(self, text: str) -> FloatArray:
        return self._get_array(
            ("text", text.lower()), lambda: load_encoder(self.runtime).embed_texts([text])[0]
        )

    def _get_array(self, key: object, compute: Callable[[], FloatArray]) -> FloatArray:
        path = self._directory / f"{compute_digest(repr(key).encode())}.npy"
        if not path.exists():
            with write_atomically(path) as partial_path:
                np.save(partial_path, compute())
        return np.load(path)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_choice_accuracy(probabilities: FloatArray, targets: Sequence[int]) -> float:
    """Returns the expected accuracy among the target and CHOICE_COUNT - 1 other labels drawn at random."""
    weaker_counts = (probabilities < probabilities[np.arange(len(targets)), targets, None]).sum(axis=1)
    draw_count = math.comb(probabilities.shape[1] - 1, CHOICE_COUNT - 1)
    return float(np.mean([math.comb(count, CHOICE_COUNT - 1) / draw_count for count in weaker_counts]))


def measure_egtea(embedder: CachedEmbedder, data: Path, clip_count: int) -> None:
    rows = read_rows(data / "clips" / "other-actions.csv")
    others = [row for row in rows if row["wearer"] != VALIDATION_WEARER]
    groups = {
        VALIDATION_WEARER: [row for row in rows if row["wearer"] == VALIDATION_WEARER],
        "Other wearers": random.Random(0).sample(others, len(others))[:clip_count],
    }
    for name, group in groups.items():
        labels = sorted({row["action"] for row in group})
        embeddings = np.stack([embedder.embed_window(data / "clips" / row["path"], None) for row in group])
        scorer, targets = embedder.create_scorer(labels), [labels.index(row["action"]) for row in group]
        is_verb = np.arange(scorer.word_weights.shape[1]) < len(embedder.runtime.spec.verbs)
        print(f"{name}: {len(group)} clips, eight of {len(labels)} labels")
        for evidence, mask in (("SigLIP alone", 0), ("with verbs", is_verb), ("with verbs and nouns", 1)):
            probabilities = replace(scorer, word_weights=scorer.word_weights * mask).score(embeddings)
            print(f"  {evidence}: {compute_choice_accuracy(probabilities[:, :-1], targets):.1%}", flush=True)


def measure_everyday(embedder: CachedEmbedder, data: Path) -> None:
    rows = read_rows(LABELS_PATH)
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    windows = [(row, second) for row in rows for second in range(int(row["start"]), int(row["end"]))]
    embeddings = np.stack([embedder.embed_window(data / row["video"], second) for row, second in windows])
    targets = np.array([prompts.index(row["prompt"]) for row, _ in windows])
    probabilities = embedder.create_scorer(prompts).score(embeddings)
    is_correct, is_null = probabilities[:, :-1].argmax(1) == targets, probabilities.argmax(1) == len(prompts)
    print(f"Everyday: {len(windows)} seconds, {len(prompts)} prompts")
    print(f"  top-1: {is_correct.mean():.1%}; null: {is_null.mean():.1%}")
    null_count = 0
    for index, prompt in enumerate(prompts):
        print(f"    {prompt}: {is_correct[targets == index].sum()} of {(targets == index).sum()}")
        scorer = embedder.create_scorer([other for other in prompts if other != prompt])
        null_count += (scorer.score(embeddings[targets == index]).argmax(1) == len(prompts) - 1).sum()
    print(f"  null without the correct prompt: {null_count / len(windows):.1%}", flush=True)

    unrelated = []
    for path in sorted((data / "videos").iterdir()):
        with suppress(InputError):  # not a video
            unrelated.append(embedder.embed_window(path, 0))
    is_null = embedder.create_scorer(prompts).score(np.stack(unrelated)).argmax(1) == len(prompts)
    print(f"  null in unrelated videos: {is_null.sum()} of {len(is_null)}", flush=True)


def measure_time(runtime: Runtime) -> None:
    """Prints CPU time, which other processes affect less than elapsed time. Use --threads 1."""

    def measure_cpu_s(function: Callable[..., object], *arguments: object) -> float:
        start_s = time.process_time()
        function(*arguments)
        return time.process_time() - start_s

    print(f"Loading SigLIP: {measure_cpu_s(load_encoder, runtime):.1f} s")
    text_times_s = [measure_cpu_s(load_encoder(runtime).embed_texts, [str(index)]) for index in range(5)]
    print(f"A new prompt: {np.median(text_times_s):.2f} s")
    runtimes = runtime, apply_prompts(runtime, PredictionOptions(prompts=["wash dishes", "use a phone"]))
    windows = [create_dummy_input(runtime.spec)]
    windows[0].frames[:, 0, 0, 0] = range(len(windows[0].frames))  # Equal frames would be encoded once.
    plain_s, prompted_s = np.median(
        [[measure_cpu_s(each.run, windows) for each in runtimes] for _ in range(5)], 0
    )
    print(f"A window on {runtime.device}: {plain_s:.2f} s, and {prompted_s:.2f} s with prompts", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--clips", type=int, default=100, help="The number of the other wearers' clips.")
    parser.add_argument("--cache", type=Path, default=get_cache_directory() / "prompts-benchmark")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    embedder = CachedEmbedder(arguments.model, arguments.cache, arguments.threads)
    if "time" in arguments.only:
        measure_time(embedder.runtime)
    if "everyday" in arguments.only:
        measure_everyday(embedder, arguments.data)
    if "egtea" in arguments.only:
        measure_egtea(embedder, arguments.data, arguments.clips)


if __name__ == "__main__":
    main()
