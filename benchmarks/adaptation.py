"""Measures adaptation's top-1 accuracy among eight random labels, by the number of examples of each.

    python benchmarks/adaptation.py CLIPS [--model NAME_OR_FILE] [--wearer ID] [--other-wearers]

CLIPS holds manifest.csv and other-actions.csv. Every test clip is of the wearer, whom the model must not have
been trained on. The examples are that wearer's other clips, and with --other-wearers also other people's.
Each row draws from the labels that have enough clips for its largest count, and takes them all if they are
fewer than eight. Embeddings are cached for each model version.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track

from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.head import EmbeddedExample, fit_head
from mcn.model.adaptation.workflow import run_example
from mcn.model.data_options import DataOptions
from mcn.model.dataset.loading import DataSources
from mcn.model.modelfile import ModelFile, read_model
from mcn.model.pretrained import resolve_model_path
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import FloatArray
from mcn.model.storage.files import compute_fingerprint, get_cache_directory, write_atomically

LABEL_COUNT, EXAMPLE_COUNTS, TRIAL_COUNT = 8, (1, 3, 5, 10), 100
MAX_OTHER_CLIPS = 10  # of each label, from the other wearers


class Clip(NamedTuple):
    label: str
    wearer: str
    embeddings: FloatArray  # (windows, features)


def measure_accuracy(
    clips: Sequence[Clip],
    base: BaseModelInfo,
    wearer: str,
    counts: Sequence[int],
    *,
    same_wearer: bool,
    named: bool,
) -> tuple[int, list[float]]:
    """Returns the number of usable labels, and for each count the mean class accuracy over random trials.

    Without `named`, the labels are numbers, so their text gives no prior.
    """
    own, others = defaultdict(list), defaultdict(list)
    for clip in clips:
        (own if clip.wearer == wearer else others)[clip.label].append(clip.embeddings)
    sources = own if same_wearer else others
    pool = sorted(label for label in own if len(sources[label]) >= max(counts) + same_wearer)
    if len(pool) < LABEL_COUNT - 1:
        return len(pool), []
    generator, accuracies = np.random.default_rng(0), defaultdict(list)
    for _ in range(TRIAL_COUNT):
        labels = generator.choice(pool, min(LABEL_COUNT, len(pool)), replace=False).tolist()
        shuffled = [[sources[each][i] for i in generator.permutation(len(sources[each]))] for each in labels]
        tests = [each[max(counts) :] for each in shuffled] if same_wearer else [own[each] for each in labels]
        names = labels if named else list(map(str, range(len(labels))))
        for count in counts:
            pairs = zip(names, shuffled, strict=True)
            head = fit_head([EmbeddedExample(name, e) for name, each in pairs for e in each[:count]], base)
            for index, embeddings in enumerate(tests):
                scores = map(head.score, embeddings)
                evidence = [(each.probabilities * each.familiarity).mean(0) for each in scores]
                accuracies[count].append(np.mean(np.argmax(evidence, axis=1) == index))
    return len(pool), [float(np.mean(accuracies[count])) for count in counts]


def print_curves(clips: Sequence[Clip], base: BaseModelInfo, wearer: str) -> None:
    """Prints a Markdown table. Each cell has the accuracy with the labels' text, and then without it."""
    known = [clip for clip in clips if clip.label in base.spec.labels]
    unknown = [clip for clip in clips if clip.label not in base.spec.labels]
    print("| Examples from | Labels |", " | ".join(map(str, EXAMPLE_COUNTS)), "|")
    print("|---|---|" + "---|" * len(EXAMPLE_COUNTS))
    for subset, kind, same_wearer, counts in (
        (clips, "any", True, EXAMPLE_COUNTS[:2]),
        (clips, "any", True, EXAMPLE_COUNTS[:3]),
        (clips, "any", True, EXAMPLE_COUNTS),
        (unknown, "not the model's", True, EXAMPLE_COUNTS[:1]),
        (known, "the model's", False, EXAMPLE_COUNTS),
        (unknown, "not the model's", False, EXAMPLE_COUNTS[:3]),
    ):
        (size, named), (_, unnamed) = (
            measure_accuracy(subset, base, wearer, counts, same_wearer=same_wearer, named=flag)
            for flag in (True, False)
        )
        if not named:
            continue
        cells = [f"{a:.0%} ({b:.0%})" for a, b in zip(named, unnamed, strict=True)]
        cells += [""] * (len(EXAMPLE_COUNTS) - len(cells))
        source = "The same wearer" if same_wearer else "Other wearers"
        print(f"| {source} | {size}, {kind} |", " | ".join(cells), "|", flush=True)


def embed_clips(directory: Path, file: ModelFile, wearer: str, other_wearers: bool) -> list[Clip]:
    """Embeds the wearer's clips, and optionally a few of the other wearers' for each label with enough."""
    paths = [directory / "manifest.csv", directory / "other-actions.csv"]
    examples = DataSources(paths, DataOptions()).examples
    selected = [example for example in examples if example.wearer == wearer]
    totals = Counter(example.action for example in examples if example.wearer != wearer)
    quotas = {
        label: quota
        for label in {example.action for example in selected}
        if totals[label] >= (quota := MAX_OTHER_CLIPS if label in file.spec.labels else EXAMPLE_COUNTS[2])
    }
    for index in np.random.default_rng(0).permutation(len(examples)):
        example = examples[index]
        if other_wearers and example.wearer != wearer and quotas.get(example.action):
            quotas[example.action] -= 1
            selected.append(example)

    runtime, clips = open_runtime(file), []
    for example in track(selected, "Embedding", transient=True):
        path = get_cache_directory() / "embeddings" / file.digest / f"{compute_fingerprint(example.path)}.npy"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, run_example(runtime, example, "embedding"))
        clips.append(Clip(str(example.action), str(example.wearer), np.load(path)))
    return clips


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="CLIPS")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--wearer", default="OP02")
    parser.add_argument("--other-wearers", action="store_true")
    arguments = parser.parse_args()
    file = read_model(resolve_model_path(arguments.model))
    if file.spec.provenance.has_wearer(arguments.wearer):
        parser.error(f"The model was trained on {arguments.wearer}. Choose another --wearer.")
    base = BaseModelInfo.from_file(file)
    clips = embed_clips(arguments.directory, file, arguments.wearer, arguments.other_wearers)
    print_curves(clips, base, arguments.wearer)


if __name__ == "__main__":
    main()
