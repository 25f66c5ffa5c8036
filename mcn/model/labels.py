"""Compares action labels, and parses them into a verb and nouns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

NONE_LABEL = "none"  # the class of time without an action
_PARTICLES = {"apart", "around", "away", "back", "down", "off", "on", "out", "over", "up"}
_ARTICLES = {"a", "an", "the"}


class LabelParts(NamedTuple):
    verb: str
    nouns: tuple[str, ...]  # at least one; the first is the object of the verb


def normalize_label(label: str) -> str:
    """Return a key that is equal for labels which differ only in case or spacing."""
    return " ".join(label.casefold().split())


def split_label(label: str) -> LabelParts | None:
    """Split "Turn on faucet" or "Pour oil,pan" into its verb and nouns. Return None if it lacks either."""
    words = label.split()
    verb_length = 1
    while verb_length < len(words) and words[verb_length].casefold() in _PARTICLES:
        verb_length += 1
    nouns = tuple(filter(None, map(_strip_article, " ".join(words[verb_length:]).split(","))))
    return LabelParts(" ".join(words[:verb_length]), nouns) if nouns else None


def find_opposite_labels(labels: Sequence[str], verb_pairs: Mapping[str, str]) -> dict[int, int]:
    """Map a label's index to that of the label with the same nouns and the other verb of its pair."""
    opposite_verbs = {**verb_pairs, **{second: first for first, second in verb_pairs.items()}}
    indices = {parts: index for index, label in enumerate(labels) if (parts := split_label(label.casefold()))}
    return {
        index: indices[opposite]
        for parts, index in indices.items()
        if (opposite := parts._replace(verb=opposite_verbs.get(parts.verb, ""))) in indices
    }


def _strip_article(phrase: str) -> str:
    first, _, rest = phrase.strip().partition(" ")
    return rest if first.casefold() in _ARTICLES else phrase.strip()
