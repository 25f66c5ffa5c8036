"""The description that a model file stores in its metadata."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

FORMAT_VERSION = 2
WINDOW_FRAMES = 24
FRAMES_PER_STEP = 3  # of a network whose image encoder reads one frame in each step
PRIOR_SIGMA = 0.15  # of the centered Gaussian that networks fall back to, as a fraction of the height
# The recipe that builds the network which format 1 files and checkpoints record as "starter".
FORMAT_1_STARTER_RECIPE = "kernel"

Task = Literal["action", "gaze"]
TimeRanges = tuple[tuple[float, float], ...]


class Geometry(BaseModel, frozen=True):
    """The pixels that the encoder reads from a window."""

    width: int
    height: int
    positions: tuple[int, ...] = Field(description="Which of a window's 24 time slots are read.")


class Provenance(BaseModel, frozen=True):
    """The training data of a model and of the models that it was initialized from. It holds no paths."""

    description: str = Field(default="", description="A summary, such as '1,754 images of 22 wearers'.")
    wearers: tuple[str, ...] = Field(default=(), description="Salted hashes of the wearer IDs.")
    wearer_salt: str = Field(default="", description="Empty in format 1, whose `wearers` are plain IDs.")
    files: tuple[str, ...] = Field(default=(), description="Content fingerprints of the training files.")
    time_ranges: dict[str, TimeRanges] = Field(
        default={}, description="For those of `files` with held-out time, the seconds that were trained on."
    )
    tasks: tuple[Task, ...] = Field(default=(), description="The tasks labeled in its own training data.")
    kept: tuple[Task, ...] = Field(default=(), description="The tasks inherited only through --init.")
    mean_gaze: tuple[float, float] = (0.5, 0.5)
    trial: bool = Field(default=False, description="Whether training stopped before its last step.")

    def add_wearers(self, wearer_ids: Iterable[str] = ()) -> Self:
        """Return a copy that also lists `wearer_ids`, in which every ID is hashed."""
        salt = self.wearer_salt or secrets.token_hex(16)
        hashes, plain_ids = (self.wearers, ()) if self.wearer_salt else ((), self.wearers)
        wearers = {*hashes, *(_hash_wearer(wearer_id, salt) for wearer_id in {*plain_ids, *wearer_ids})}
        return self.model_copy(update={"wearers": tuple(sorted(wearers)), "wearer_salt": salt})

    def has_wearer(self, wearer_id: str) -> bool:
        """Return whether the training data includes this wearer, ignoring case."""
        if self.wearer_salt:
            return _hash_wearer(wearer_id, self.wearer_salt) in self.wearers
        return wearer_id.casefold() in map(str.casefold, self.wearers)


def _hash_wearer(wearer_id: str, salt: str) -> str:
    # scrypt, because IDs are short and a fast hash would make guessing them cheap.
    return hashlib.scrypt(
        wearer_id.casefold().encode(), salt=salt.encode(), n=2**13, r=8, p=1, dklen=16
    ).hex()


class Calibration(BaseModel, frozen=True):
    """Parameters that are fitted on validation data after export, and applied by the predictor."""

    temperature: float = Field(
        default=1.0, description="`likelihoods` is raised to 1/temperature and normalized."
    )
    verb_temperature: float = Field(default=1.0, description="The same for `verb_likelihoods`.")
    noun_temperature: float = Field(default=1.0, description="The same for `noun_likelihoods`.")
    null_threshold: float = Field(default=0.0, description="A less probable segment has a null label.")
    point: Literal["centre", "peak"] = Field(default="centre", description="How a gaze map becomes a point.")


class ModelSpec(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    name: str
    recipe: str
    encoder: str
    labels: tuple[str, ...]
    none_label: str | None = Field(
        default=None, description="The class that stands for no action, if there is one."
    )
    verbs: tuple[str, ...] = Field(default=(), description="The classes of `verb_likelihoods`, in order.")
    nouns: tuple[str, ...] = Field(default=(), description="The classes of `noun_likelihoods`, in order.")
    geometry: Geometry
    architecture: dict[str, Any] = Field(default={}, description="The settings that size the network.")
    takes_action: bool = Field(default=True, description="Whether a given action steers the gaze.")
    provenance: Provenance = Provenance()
    calibration: Calibration = Calibration()
    scores: dict[str, float] = Field(default={}, description="Measured on the validation data.")
    base: "ModelSpec | None" = Field(
        default=None,
        description="For an adapted model, the model whose graph computes its embedding and gaze.",
        exclude_if=lambda value: value is None,
    )

    @property
    def current_recipe(self) -> str:
        """The name that this model's recipe has in the current format."""
        is_renamed = self.format_version == 1 and self.recipe == "starter"
        return FORMAT_1_STARTER_RECIPE if is_renamed else self.recipe

    def migrate(self) -> Self:
        """Return this spec in the current format, for training. Serving uses a spec as it was stored."""
        if self.format_version == FORMAT_VERSION:
            return self
        provenance = self.provenance.add_wearers()
        return self.model_copy(
            update={"format_version": FORMAT_VERSION, "recipe": self.current_recipe, "provenance": provenance}
        )
