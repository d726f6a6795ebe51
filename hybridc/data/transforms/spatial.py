"""Mapping of sensor pixels to input cells through lookup tables, so that spatial augmentation has no extra cost."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.events import EventFormatError, Size, are_outliers_rare
from hybridc.errors import HybridcError
from hybridc.spec.data import DataSpec

if TYPE_CHECKING:
    from hybridc.spec import Spec

DATASET_SENSORS = {"nmnist": (34, 34), "dvsgesture": (128, 128)}
MAX_CORNER_FRACTION = 0.8  # Events within this fraction of both sensor sides indicate a smaller camera.

# An event's cell is the sum of a column entry and a row entry. The bits above the cell index flag events to discard:
# DISCARD_FLAG on either axis is sufficient, whereas a cutout needs CUTOUT_FLAG on both.
CUTOUT_FLAG = 1 << 28
DISCARD_FLAG = 2 * CUTOUT_FLAG


def get_input_shape(spec: "Spec") -> tuple[int, int, int]:
    """Return the (channels, height, width) of `spec.input`, after checking that events can represent it."""
    channels, (height, width) = spec.input.channels, spec.input.size
    if channels > 2 or channels * height * width > CUTOUT_FLAG:
        raise HybridcError(
            f"events cannot fill an input of {channels} channels of {width}x{height}. "
            f"Set input.channels to 2 (OFF, ON) or 1 (both together), with at most {CUTOUT_FLAG} values per step."
        )
    return channels, height, width


def get_declared_sensor_size(file_sensor_size: Size | None, spec: "Spec") -> Size | None:
    """Return the first sensor size that is declared by the file, `data.sensor` or the built-in dataset.

    Args:
        file_sensor_size: The height and width in the recording's file, if any.
        spec: Supplies `data.sensor` and `data.dataset`.
    """
    return file_sensor_size or spec.data.sensor or DATASET_SENSORS.get(spec.data.dataset)


def resolve_sensor_size(file_sensor_size: Size | None, extent: Size, spec: "Spec") -> Size:
    """Return the height and width of the sensor area to fit into the input.

    Args:
        file_sensor_size: The height and width in the recording's file, if any.
        extent: The extent of the recording's events, which applies if no size is declared.
        spec: Supplies the declared size, `data.fit` and `input.size`.
    """
    height, width = get_declared_sensor_size(file_sensor_size, spec) or extent
    if spec.data.fit == "pad":
        return min(height, spec.input.size[0]), min(width, spec.input.size[1])
    return height, width


def count_outliers(x: np.ndarray, y: np.ndarray, sensor: Size) -> int:
    """Return the number of events outside the sensor.

    Args:
        x: Pixel columns, of shape (events,).
        y: Pixel rows, of shape (events,).
        sensor: The sensor's height and width.
    """
    return int(np.count_nonzero((x >= sensor[1]) | (y >= sensor[0])))


def check_outlier_count(outlier_count: int, event_count: int, extent: Size, sensor: Size, spec: "Spec") -> None:
    """Raise an `EventFormatError` if so many events are outside the sensor that its assumed size is wrong.

    Args:
        outlier_count: The number of events outside the sensor.
        event_count: The total number of events.
        extent: The events' extent, for the error message.
        sensor: The assumed height and width.
        spec: Supplies `data.fit` and `input.size`, for the error message.
    """
    if not outlier_count or are_outliers_rare(outlier_count, event_count):
        return
    remedy = "Specify the camera's size with --set data.sensor=[HEIGHT,WIDTH]."
    if spec.data.fit == "pad" and (extent[0] > spec.input.size[0] or extent[1] > spec.input.size[1]):
        sensor, remedy = spec.input.size, "Use --set data.fit=stretch or crop, or train with a larger input.size."
    description = f"events reach x = {extent[1] - 1} and y = {extent[0] - 1}"
    raise EventFormatError(f"{description}, outside {sensor[1]}x{sensor[0]} (width x height)", remedy)


def build_empty_crop_error(event_count: int, sensor: Size, spec: "Spec") -> EventFormatError:
    """Build the error for a recording whose events are all outside the central crop.

    Args:
        event_count: The number of events.
        sensor: The sensor's height and width.
        spec: Supplies `input.size`, the size of the crop.
    """
    height, width = spec.input.size
    cause = f"the central {width}x{height} of {sensor[1]}x{sensor[0]} pixels contain none of its {event_count:,} events"
    return EventFormatError(cause, "Set data.fit=stretch, check data.sensor, or set data.allow_empty_windows=true.")


def covers_only_corner(file_sensor_size: Size | None, extent: Size, spec: "Spec") -> bool:
    """Return whether a recording that is fitted from `data.sensor` appears to come from a smaller camera.

    Args:
        file_sensor_size: The height and width in the recording's file, if any.
        extent: The extent of the recording's events.
        spec: Supplies `data.sensor` and `data.fit`.
    """
    sensor = spec.data.sensor
    if file_sensor_size or not sensor or spec.data.fit == "pad":
        return False
    return extent[0] <= MAX_CORNER_FRACTION * sensor[0] and extent[1] <= MAX_CORNER_FRACTION * sensor[1]


def encode_rows(events: np.ndarray) -> np.ndarray:
    """Return 2 * y + polarity of `events` as uint16, so that one lookup table serves both fields."""
    return events["y"].astype(np.uint16) * 2 + events["p"].astype(np.uint16)


@dataclass(frozen=True)
class Placement:
    """The mapping from sensor pixels to input cells for each sample of a batch."""

    column_table: np.ndarray
    """Of shape (samples, maximum sensor width + 1). The last entry of each table applies to out-of-range events."""
    row_table: np.ndarray
    """Of shape (samples, 2 * (maximum sensor height + 1)), indexed by `encode_rows`."""
    gain: np.ndarray
    offset: np.ndarray
    """Both of shape (samples, 2): the sensor point (x, y) maps to gain * (x, y) + offset, before any rotation."""
    size: Size
    """The input's height and width."""
    rotation: np.ndarray | None = None
    """Rotation matrices about the input's center, of shape (samples, 2, 2)."""

    def compute_cells(self, sample_index: int, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Map one sample's events to input cells.

        Args:
            sample_index: The sample's index in the batch.
            x: Pixel columns, of shape (events,).
            rows: The result of `encode_rows`, of shape (events,).

        Returns:
            Cell indices with discard flags for `filter_events`, of shape (events,).
        """
        cells = self.column_table[sample_index].take(x, mode="clip")
        cells += self.row_table[sample_index].take(rows, mode="clip")
        if self.rotation is not None:
            # A rotation mixes the axes, so here the tables contain only the channel and the flags.
            height, width = self.size
            center = np.array([width, height]) / 2
            rotation, gain = self.rotation[sample_index], self.gain[sample_index]
            matrix = (rotation * gain).astype(np.float32)
            shift = rotation @ (gain / 2 + self.offset[sample_index] - center) + center
            points = matrix @ np.stack([x, rows >> 1], dtype=np.float32) + shift[:, None].astype(np.float32)
            input_x, input_y = np.floor(points).astype(np.int32)
            cells += input_y * width + input_x
            cells[(input_x < 0) | (input_x >= width) | (input_y < 0) | (input_y >= height)] = DISCARD_FLAG
        return cells

    def to_input(self, points: np.ndarray) -> np.ndarray:
        """Map sensor coordinates to input coordinates. Pixel i covers the range from i to i + 1.

        Args:
            points: (x, y) pairs, of shape (samples, ..., 2).
        """
        flat_points = points.reshape(len(points), -1, 2) * self.gain[:, None] + self.offset[:, None]
        if self.rotation is not None:
            center = np.array(self.size[::-1]) / 2
            flat_points = (flat_points - center) @ self.rotation.transpose(0, 2, 1) + center
        return flat_points.reshape(points.shape)

    def to_sensor(self, points: np.ndarray) -> np.ndarray:
        """Map `points` of shape (samples, ..., 2) from input to sensor coordinates; the inverse of `to_input`."""
        flat_points = points.reshape(len(points), -1, 2)
        if self.rotation is not None:
            center = np.array(self.size[::-1]) / 2
            flat_points = (flat_points - center) @ self.rotation + center
        return ((flat_points - self.offset[:, None]) / self.gain[:, None]).reshape(points.shape)


def build_placement(sensor_sizes: np.ndarray, spec: "Spec", rng: np.random.Generator | None = None) -> Placement:
    """Build the lookup tables for a batch.

    Args:
        sensor_sizes: Each sample's sensor height and width, of shape (samples, 2).
        spec: Supplies the input shape, `data.fit` and `data.augment`.
        rng: The generator for `data.augment`, or None for no augmentation.
    """
    channels, height, width = get_input_shape(spec)
    augment = spec.data.augment
    y, y_flags, y_affine = _map_axis(
        sensor_sizes[:, :1], height, spec.data, augment.shift[0], rng, flip=augment.flip_vertical
    )
    x, x_flags, x_affine = _map_axis(sensor_sizes[:, 1:], width, spec.data, augment.shift[1], rng, flip=augment.flip)
    row_table = np.repeat(y * width + y_flags, 2, axis=1)
    channel_offset = (channels - 1) * height * width
    is_inverted = rng.integers(2, size=(len(y), 1), dtype=np.int32) if rng and augment.invert else 0
    row_table[:, 0::2] += channel_offset * is_inverted
    row_table[:, 1::2] += channel_offset * (1 - is_inverted)
    rotation = None
    if rng and augment.rotate:
        angles = np.radians(rng.uniform(-augment.rotate, augment.rotate, len(sensor_sizes)))
        rotation = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], 1).reshape(-1, 2, 2)
    gain, offset = np.concatenate([x_affine, y_affine], -1)
    return Placement(x + x_flags, row_table, gain, offset, (height, width), rotation)


def _map_axis(
    sensor_lengths: np.ndarray,
    input_length: int,
    data: DataSpec,
    max_shift: int,
    rng: np.random.Generator | None,
    *,
    flip: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Map the sensor coordinates along one axis, for `sensor_lengths` of shape (samples, 1).

    Returns:
        The input coordinates and the flags, each of shape (samples, maximum sensor length + 1), and the gain and
        offset, stacked to shape (2, samples, 1).
    """
    augment, coordinates = data.augment, np.arange(sensor_lengths.max(initial=1) + 1)
    centered_coordinates = coordinates + 0.5 - sensor_lengths / 2
    if data.fit == "stretch":
        scale, center = input_length / sensor_lengths, np.full(sensor_lengths.shape, input_length / 2)
    else:
        scale = np.ones(sensor_lengths.shape)
        center = sensor_lengths / 2 - np.maximum(sensor_lengths - input_length, 0) // 2
    if rng:
        scale *= rng.uniform(1 - augment.zoom, 1 + augment.zoom, sensor_lengths.shape)
        center += rng.integers(-max_shift, max_shift + 1, sensor_lengths.shape)
        if flip:
            scale *= 1 - 2 * rng.integers(2, size=sensor_lengths.shape)
    input_coordinates = np.floor(centered_coordinates * scale + center + 1e-9).astype(np.int32)
    is_rotated = bool(rng and augment.rotate)
    is_outside = coordinates >= sensor_lengths
    if not is_rotated:
        is_outside |= (input_coordinates < 0) | (input_coordinates >= input_length)
    flags = is_outside * np.int32(DISCARD_FLAG)
    if rng and augment.cutout:
        cutout_length = rng.uniform(0, augment.cutout * input_length, sensor_lengths.shape)
        cutout_center = rng.uniform(0, input_length, sensor_lengths.shape)
        in_cutout = np.abs(input_coordinates + 0.5 - cutout_center) < cutout_length / 2
        flags[~is_outside & in_cutout] = CUTOUT_FLAG
    input_coordinates[is_outside | is_rotated] = 0
    return input_coordinates, flags, np.stack([scale, center - scale * sensor_lengths / 2])


def filter_events(
    cells: np.ndarray, offsets: np.ndarray, keep_mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Remove flagged and masked events.

    Args:
        cells: The result of `Placement.compute_cells`, of shape (events,).
        offsets: The index of each step's first event, of shape (steps + 1,).
        keep_mask: False for further events to remove, of shape (events,).

    Returns:
        The remaining cells without flags, and their offsets.
    """
    if keep_mask is None and cells.max(initial=0) < CUTOUT_FLAG:
        return cells, offsets
    indices = np.flatnonzero(cells < DISCARD_FLAG if keep_mask is None else (cells < DISCARD_FLAG) & keep_mask)
    cells = cells.take(indices)
    cells &= CUTOUT_FLAG - 1
    return cells, indices.searchsorted(offsets)
