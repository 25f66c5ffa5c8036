"""The options that control how labeled data is read, and the names of its splits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class DataOptions:
    egtea_split: int = 1
    columns: Mapping[str, str] = field(default_factory=dict)  # a manifest column, and the table's name for it
    none_class: bool = False
    video: Path | None = None  # the video of a table that has no paths
    other_actions: tuple[Path, ...] = ()  # manifests whose labels do not join `Dataset.labels`
    tiers: tuple[str, ...] = ()  # the ELAN tiers or BORIS subjects to read
    gaze_offset_s: float | None = None  # replaces every recording's stated or estimated offset
