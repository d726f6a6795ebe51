"""Selection of one camera in a table whose camera column interleaves the events of several cameras."""

from collections.abc import Iterable

import numpy as np

from hybridc.data.events import EventFormatError
from hybridc.data.parsing.columns import ReaderOptions

ALL_CAMERAS = "all"
MAX_CAMERA_IDS = 16  # The number of IDs that an error message lists.


def select_camera_id(column_chunks: Iterable[np.ndarray], options: ReaderOptions) -> str | None:
    """Return the ID of the camera to read, or None if every row is read.

    Args:
        column_chunks: The camera column, in chunks of shape (events,).
        options: The reader options.
    """
    camera = options.camera
    if camera == ALL_CAMERAS or options.camera_column is False:
        return None
    camera_ids = list(dict.fromkeys(_format_id(value) for chunk in column_chunks for value in np.unique(chunk)))
    requested_id = None if camera is None else _format_id(camera)
    if requested_id in camera_ids:
        return requested_id
    # A name such as `left` may have selected an HDF5 group, whose column has one numeric ID.
    is_comparable = camera_ids and requested_id and requested_id.isdecimal() == camera_ids[0].isdecimal()
    if len(camera_ids) < 2 and not is_comparable:
        return None
    cause = f"its camera column has the IDs {', '.join(camera_ids[:MAX_CAMERA_IDS])[:200]}"
    cause += f", and camera={camera!r} is none of them" if camera else ""
    raise EventFormatError(cause, f"Set data.camera (--camera) to one ID, or to {ALL_CAMERAS} to merge the cameras.")


def get_camera_mask(column: np.ndarray, camera_id: str) -> np.ndarray:
    """Return a boolean mask of the elements of the camera `column` that equal `camera_id`."""
    values, indices = np.unique(column, return_inverse=True)
    return np.array([_format_id(value) == camera_id for value in values], bool)[indices]


def _format_id(value: object) -> str:
    """Normalize a camera ID, so that 1, 1.0 and "01" are equal and case is ignored."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    try:
        return f"{float(text.replace(',', '.')):.15g}"
    except ValueError:
        return text.strip().lower()
