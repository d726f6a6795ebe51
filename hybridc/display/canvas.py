"""One GIF frame: an event image with overlays, and a caption area below it."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hybridc.display.images import build_palette, compute_shade_levels

# In image pixels.
MIN_IMAGE_SIZE = 320
CAPTION_HEIGHT = 40
MARGIN = 8
BAR_HEIGHT = 5

LEVEL_COUNT = 4
# Palette indices. WHITE is the level of a pixel without events; the other colors follow the event levels.
WHITE, BLACK, GRAY, GREEN = LEVEL_COUNT, 2 * LEVEL_COUNT + 1, 2 * LEVEL_COUNT + 2, 2 * LEVEL_COUNT + 3
PALETTE = [*build_palette(LEVEL_COUNT).reshape(-1).tolist(), 20, 20, 20, 225, 225, 225, 46, 160, 67]


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path

    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


def truncate_text(text: str, max_length: int = 20) -> str:
    """Collapse the whitespace in `text`, and truncate it to `max_length` characters including an ellipsis."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


class Canvas:
    """A frame to draw on. The coordinates of all methods are in the pixels of `counts`.

    Args:
        counts: Event counts of shape (channels, height, width).
        time_seconds: The timestamp to print in the caption area.
    """

    def __init__(self, counts: np.ndarray, time_seconds: float) -> None:
        self._scale = math.ceil(MIN_IMAGE_SIZE / max(counts.shape[1:]))
        color_indices = (compute_shade_levels(counts, LEVEL_COUNT) + LEVEL_COUNT).astype(np.uint8)
        pixels = color_indices.repeat(self._scale, 0).repeat(self._scale, 1)
        self._bottom, self._width = pixels.shape[0], max(pixels.shape[1], MIN_IMAGE_SIZE)
        self._left = (self._width - pixels.shape[1]) // 2
        self._caption_y = self._bottom + (BAR_HEIGHT + CAPTION_HEIGHT) // 2
        self.image = Image.new("P", (self._width, self._bottom + CAPTION_HEIGHT), WHITE)
        self.image.paste(Image.fromarray(pixels), (self._left, 0))
        self.image.putpalette(PALETTE)
        self._draw = ImageDraw.Draw(self.image)
        self.draw_bar(1, GRAY)
        timestamp = f"{time_seconds:.3f} s"
        self._draw.text((self._width - MARGIN, self._caption_y), timestamp, BLACK, _load_font(15), anchor="rm")

    def draw_caption(self, text: str) -> None:
        """Draw `text` left-aligned in the caption area."""
        self._draw.text((MARGIN, self._caption_y), text, BLACK, _load_font(15), anchor="lm")

    def draw_bar(self, fraction: float, color: int = GREEN) -> None:
        """Draw a horizontal bar below the event image.

        Args:
            fraction: The bar's length relative to the frame's width.
            color: An index into `PALETTE`.
        """
        self._draw.rectangle((0, self._bottom, self._width * fraction, self._bottom + BAR_HEIGHT), color)

    def draw_box(self, corners: Sequence[float], text: str) -> None:
        """Draw a bounding box.

        Args:
            corners: (x0, y0, x1, y1).
            text: The label above the box.
        """
        (x0, y0), (x1, y1) = self._to_image_coordinates(*corners[:2]), self._to_image_coordinates(*corners[2:])
        self._draw.rectangle((x0, y0, x1, y1), outline=GREEN, width=2)
        self._draw.text((x0, max(y0, 15)), text, BLACK, _load_font(11), anchor="ld")

    def draw_cross(self, x: float, y: float, radius: int = 8) -> None:
        """Draw a cross marker.

        Args:
            x: The horizontal coordinate of the center.
            y: The vertical coordinate of the center.
            radius: The length of each arm, in image pixels.
        """
        x, y = self._to_image_coordinates(x, y)
        self._draw.line((x - radius, y, x + radius, y), GREEN, width=3)
        self._draw.line((x, y - radius, x, y + radius), GREEN, width=3)

    def _to_image_coordinates(self, x: float, y: float) -> tuple[float, float]:
        return self._left + x * self._scale, y * self._scale
