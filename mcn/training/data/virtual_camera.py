"""A virtual camera, which pans and zooms over an image or a clip while its labels move along."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from mcn.model.dataset.examples import Box, ImageExample, open_example
from mcn.model.runtime.base import FloatArray
from mcn.model.spec import WINDOW_FRAMES, Geometry

MIN_VIEW_SIZE = 0.65
WHOLE_VIEW_PROBABILITY = 0.25


def read_image(example: ImageExample, width: int, height: int) -> NDArray[np.uint8]:
    with open_example(example) as image:
        return next(image.frames()).to_rgb(width, height)


@dataclass(frozen=True)
class CameraPath:
    """The rectangle that is in view in each of the 24 frames, where the source spans 0 to 1."""

    corners: FloatArray  # (24, 2): the point that appears at the top left
    sizes: FloatArray  # (24, 2), or (24, 1) if width and height are equal; a negative width mirrors

    @classmethod
    def from_rectangle(cls, corner: Sequence[float] = (0, 0), size: Sequence[float] = (1, 1)) -> Self:
        return cls(*(np.tile(np.array(pair, np.float32), (WINDOW_FRAMES, 1)) for pair in (corner, size)))

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> Self:
        """Draws a straight pan and zoom that stays inside the source."""
        is_whole = rng.random((2, 1)) < WHOLE_VIEW_PROBABILITY
        sizes = np.where(is_whole, 1, rng.uniform(MIN_VIEW_SIZE, 1, (2, 1)))
        corners = rng.random((2, 2)) * (1 - sizes)
        paths = (np.linspace(first, last, WINDOW_FRAMES) for first, last in (corners, sizes))
        return cls(*(path.astype(np.float32) for path in paths))

    def render_frames(self, example: ImageExample, geometry: Geometry) -> NDArray[np.uint8]:
        size = np.array([geometry.width, geometry.height])
        source_size = size * 3  # fine enough to position a view to a fraction of an output pixel
        pixels, views = read_image(example, *source_size.tolist()), []
        for slot in geometry.positions:
            left, top = np.rint(self.corners[slot] * source_size).astype(int)
            right, bottom = np.rint((self.corners[slot] + self.sizes[slot]) * source_size).astype(int)
            view = pixels[top:bottom, left:right]
            views.append(cv2.resize(view, size.tolist(), interpolation=cv2.INTER_AREA))
        return np.stack(views).astype(np.uint8, copy=False)

    def project_gaze(self, gaze: FloatArray, gaze_mask: NDArray[Any]) -> tuple[FloatArray, FloatArray]:
        """Returns (24, 2) `gaze` in the view's coordinates, and `gaze_mask` cleared where it is outside."""
        points = (gaze - self.corners) / self.sizes
        mask = gaze_mask * ((points >= 0) & (points <= 1)).all(1)
        return (points * mask[:, None]).astype(np.float32), mask.astype(np.float32)

    def compute_coverage(
        self, boxes: Sequence[Box], slots: Sequence[int], rows: int, columns: int
    ) -> FloatArray:
        """Returns (boxes, slots, rows, columns): the fraction of each cell that lies in each box."""
        edges = np.array([box[2:] for box in boxes], np.float32).reshape(-1, 1, 2, 2)
        edges = (edges - self.corners[slots, None]) / self.sizes[slots, None]  # (boxes, slots, 2 corners, xy)
        x, y = (
            np.ptp(np.clip(edges[..., axis, None] * count - np.arange(count), 0, 1), axis=2)
            for axis, count in enumerate((columns, rows))
        )
        return (y[..., None] * x[..., None, :]).astype(np.float32)
