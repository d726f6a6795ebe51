"""Decoding of numeric tables to events: column roles, time units and polarity encodings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybridc.data.events import EVENTS, EventFormatError, Size, make_events
from hybridc.data.parsing.time_units import (
    MICROSECONDS_PER_UNIT,
    TIME_UNIT_REMEDY,
    check_timestamp_precision,
    infer_time_unit,
    is_integral,
)
from hybridc.errors import HybridcError
from hybridc.spec.data import MAX_SENSOR_SIDE, DataSpec, RasterSpec, is_axis_order

COLUMN_ORDERS = ("txyp", "xytp", "xypt", "tpxy", "ptxy", "pxyt")
COLUMN_NAME_PATTERNS = {
    "t": "t|ts|times?|time ?stamps?",
    "x": "xs?|col|column",
    "y": "ys?|row",
    "p": "ps?|pol|polarity|polarities|on|is increase|sign",
}
CHANNEL_NAME_PATTERN = "channels?|units?|neurons?|address(es)?|addr|taxels?"
CAMERA_NAME_PATTERN = "(cam|camera)s?( ?(ids?|index|idx|number|num|no|name))?|(sensor|device) (ids?|index)"
TIME_UNIT_PATTERNS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msec|millis\\w*",
    "us": "[uµμ]s|usec|micros\\w*",
    "ns": "ns|nsec|nanos\\w*",
}
UNSUPPORTED_UNIT_PATTERN = re.compile(r" (\d|min|h\b|hours?|ps\b|ticks?|steps?|frames?|samples?|\w*[?\ufffd])")
NAME_PREFIX_PATTERN = "((events?|pixel|pos|position|coords?|addr|address|spike|dvs) )?"
MAX_OUTLIER_FRACTION = 0.01  # The fraction of events that may lie outside the sensor.


@dataclass(frozen=True)
class ReaderOptions:
    """Settings for ambiguous files. Each corresponds to the `data` field of the same name; None leaves it unset."""

    time_unit: str | None = None
    columns: str | None = None
    camera: str | None = None
    sensor: Size | None = None
    raster: RasterSpec | None = None
    infer_sensor: bool | None = None
    camera_column: bool | None = None
    """For this field and `infer_sensor`, None is equivalent to True."""

    def __post_init__(self) -> None:
        if self.time_unit not in (None, *MICROSECONDS_PER_UNIT):
            raise HybridcError(f"unknown time unit {self.time_unit!r}; expected s, ms, us or ns")
        if self.columns is not None and not is_axis_order(self.columns):
            raise HybridcError(f"unknown column order {self.columns!r}; name t, x and any y and p once, as in xytp")

    @classmethod
    def from_arguments(
        cls,
        time_unit: str | None,
        columns: str | None,
        camera: str | None,
        sensor: Sequence[int] | None,
        raster: tuple[str, float] | None,
    ) -> "ReaderOptions":
        """Build the options from a function's arguments or a command's options.

        Args:
            time_unit: "s", "ms", "us" or "ns".
            columns: The column order, such as "xytp".
            camera: A part of a path or topic, or an ID in a camera column.
            sensor: The sensor's height and width.
            raster: A dense array's axes and its step in ms.
        """
        try:
            raster_spec = RasterSpec(axes=raster[0], dt_ms=raster[1]) if raster else None
        except (ValueError, IndexError):
            raise HybridcError(f"invalid raster {raster}; expected axes and a step in ms, such as tx and 5") from None
        return cls(time_unit, columns, camera, (sensor[0], sensor[1]) if sensor else None, raster_spec)

    @classmethod
    def from_spec(cls, data: DataSpec) -> "ReaderOptions":
        """Build the options from the spec's `data` section."""
        return cls(
            data.time_unit, data.columns, data.camera, data.sensor, data.raster, data.infer_sensor, data.camera_column
        )

    def with_defaults(self, defaults: "ReaderOptions") -> "ReaderOptions":
        """Return these options, with the values of `defaults` for those that are unset."""
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Header:
    """The roles of a table's columns."""

    order: str
    """The table's roles, such as txyp or tx."""
    column_indices: tuple[int, ...]
    """The index of each role among the table's columns."""
    time_name: str = "t"
    camera_index: int | None = None
    """The index of the column that contains each event's camera ID."""

    def get_time_unit(self, options: ReaderOptions) -> str | None:
        """Return the unit that the time column's name specifies or, if it has none, the one in `options`."""
        unsupported_unit = UNSUPPORTED_UNIT_PATTERN.search(self.time_name)
        if unsupported_unit and not options.time_unit:
            raise EventFormatError(f"the unit of the column {self.time_name!r} is unknown", TIME_UNIT_REMEDY)
        named_units = (
            unit for unit, pattern in TIME_UNIT_PATTERNS.items() if re.search(rf" ({pattern})\b", self.time_name)
        )
        return options.time_unit if unsupported_unit else next(named_units, options.time_unit)


def _normalize_name(name: str) -> str:
    """Split a name such as `Timestamp (µs)` or `timestampUs` into lower-case words, keeping undecodable characters."""
    return " ".join(re.findall(r"(?:[^\W_]|[?\ufffd])+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def find_column_roles(names: Sequence[str]) -> dict[str, int]:
    """Return the column index of each of the roles t, x, y and p that can be identified unambiguously.

    Args:
        names: The column names, such as `Timestamp (µs)`, `pos_x` or `pol`.
    """
    normalized_names = [_normalize_name(name) for name in names]

    def find_index(pattern: str) -> int | None:
        prefixed_pattern = rf"{NAME_PREFIX_PATTERN}({pattern})\b"
        indices = [i for i, name in enumerate(normalized_names) if re.match(prefixed_pattern, name)]
        if len(indices) > 1:  # For example, t and t_offset.
            indices = [i for i in indices if re.fullmatch(pattern, normalized_names[i])]
        return indices[0] if len(indices) == 1 else None

    role_indices = {role: find_index(pattern) for role, pattern in COLUMN_NAME_PATTERNS.items()}
    if role_indices["x"] is None and role_indices["y"] is None:
        role_indices["x"] = find_index(CHANNEL_NAME_PATTERN)
    return {role: index for role, index in role_indices.items() if index is not None}


def parse_header(names: Sequence[str]) -> Header | None:
    """Return the header for the column `names`, or None if they do not describe events.

    The roles y and p may be missing only if no unidentified column could have them.
    """
    roles = find_column_roles(names)
    normalized_names = [_normalize_name(name) for name in names]
    camera_pattern = f"{NAME_PREFIX_PATTERN}({CAMERA_NAME_PATTERN})"
    camera_index = next((i for i, name in enumerate(normalized_names) if re.fullmatch(camera_pattern, name)), None)
    data_column_count = sum(
        i != camera_index and name not in ("", "index", "unnamed 0") for i, name in enumerate(normalized_names)
    )
    if not {"t", "x"} <= roles.keys() or len(roles) < min(4, data_column_count):
        return None
    return Header("".join(roles), tuple(roles.values()), normalized_names[roles["t"]], camera_index)


def require_header(names: Sequence[str], options: ReaderOptions, line: int | None = None) -> Header:
    """Return the header for a row that is known to contain column names.

    Args:
        names: The column names.
        options: The reader options. `options.columns` applies if the names are not recognized.
        line: The row's line number, for the error message.

    Raises:
        EventFormatError: If neither the names nor `options` identify the columns.
    """
    if header := parse_header(names):
        return header
    if options.columns and len(options.columns) == len(names):
        return Header(options.columns, tuple(range(len(names))), _normalize_name(names[options.columns.index("t")]))
    remedy = "Name them t, x, y and p, or specify their order with data.columns (--columns), as in xytp."
    raise EventFormatError(f"the columns {', '.join(names)[:200]} are not recognized", remedy, line)


class TableDecoder:
    """Decodes a table chunk by chunk. The first chunk determines whatever the header and the options leave unspecified.

    Events without y are in row 0, and events without p are ON.

    Args:
        options: The reader options.
        header: The table's header, if it has one.
        size: The sensor size that the file specifies.
        is_packet: Whether the table may be a very short part of a stream.
    """

    def __init__(
        self, options: ReaderOptions, header: Header | None, size: Size | None = None, *, is_packet: bool = False
    ) -> None:
        self.order = header.order if header else options.columns
        self.unit = header.get_time_unit(options) if header else options.time_unit
        self._is_packet, self._has_integer_times = is_packet, False
        self._has_sensor = bool(size or options.sensor)
        self.outlier_count = 0
        """The number of events dropped because their coordinates are outside the range of any sensor."""

    @np.errstate(over="ignore", invalid="ignore")  # Invalid values are rejected below.
    def __call__(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Decode one chunk to an `EVENTS` array.

        Args:
            columns: Arrays of shape (events,): the header's columns in its order or, without a header, all columns.
        """
        if any(column.dtype.kind not in "biuf" or column.shape != (len(columns[0]),) for column in columns):
            raise EventFormatError(
                "the columns are not numeric arrays of equal length", "Provide a value for each event in each column."
            )
        event_count = len(columns[0])
        if not event_count:
            return np.empty(0, EVENTS)
        self.order = self.order or _infer_order(columns)
        columns_by_role = dict(zip(self.order, columns, strict=True))
        t, x = columns_by_role["t"], columns_by_role["x"]
        y = columns_by_role.get("y", np.zeros(event_count, int))
        p = columns_by_role.get("p", np.ones(event_count, int))
        if not (in_range := _is_pixel(x) & _is_pixel(y)).all():
            self._count_outliers(x, y, in_range)
            t, x, y, p = (column[in_range] for column in (t, x, y, p))
        _check_values(_is_polarity(p), p, "polarity", "Polarity is 0 and 1, or -1 and 1.")
        _check_values(np.isfinite(t), t, "time", "Times are finite numbers.")
        check_timestamp_precision(t, self.unit)
        if self.unit is None:
            self.unit = infer_time_unit(t, x, y, is_packet=self._is_packet)
            self._has_integer_times = bool(is_integral(t).all())
        elif self._has_integer_times and self.unit == "us":
            _check_values(is_integral(t), t, "time", "Earlier times were integers. Specify the time unit.")
        if self.unit != "us" or t.dtype.kind == "f":
            t = np.rint(t.astype(np.float64) * MICROSECONDS_PER_UNIT[self.unit])
        _check_values(np.abs(t.astype(np.float64)) < 2.0**61, t, "time in µs", "Check the time unit.")
        return make_events(t, x, y, p > 0)

    def _count_outliers(self, x: np.ndarray, y: np.ndarray, in_range: np.ndarray) -> None:
        """Count the events that are not `in_range`; raise unless they are rare and the sensor size is known."""
        outlier_count = len(x) - int(in_range.sum())
        is_rare = outlier_count <= 1 + MAX_OUTLIER_FRACTION * len(x) and outlier_count < len(x)
        remedy = f"Coordinates are integers from 0 to {MAX_SENSOR_SIDE - 1}."
        if is_rare and not self._has_sensor:
            remedy += " To drop events outside the sensor, set data.sensor (--sensor)."
        for name, column in (("x", x), ("y", y)):
            is_integer = np.isfinite(column) & is_integral(column)
            _check_values(is_integer if is_rare and self._has_sensor else _is_pixel(column), column, name, remedy)
        self.outlier_count += outlier_count


def _is_pixel(column: np.ndarray) -> np.ndarray:
    return (column >= 0) & (column < MAX_SENSOR_SIDE) & is_integral(column)


def _is_polarity(column: np.ndarray) -> np.ndarray:
    return (column == 1) | (column == (-1 if (column == -1).any() else 0))


def _check_values(is_valid: np.ndarray, column: np.ndarray, name: str, remedy: str) -> None:
    if not is_valid.all():
        raise EventFormatError(f"an event has {name} = {column[is_valid.argmin()]}", remedy)


def _infer_order(columns: Sequence[np.ndarray]) -> str:
    """Return the column order that best matches the value ranges of `columns`. x always precedes y."""
    pixel_fractions = [_is_pixel(column).mean() for column in columns]
    polarity_fractions = [_is_polarity(column).mean() for column in columns]
    is_increasing = [(column[1:] >= column[:-1]).sum() >= 0.75 * (len(column) - 1) for column in columns]
    maxima = [float(column.max()) for column in columns]

    def score_order(order: str) -> tuple[float, ...]:
        t, x, y, p = map(order.index, "txyp")
        return (
            polarity_fractions[p] + (pixel_fractions[x] + pixel_fractions[y]),
            bool(is_increasing[t]),
            maxima[t],
            order in COLUMN_ORDERS[:2],
        )

    best_order, second_order = sorted(COLUMN_ORDERS, key=score_order, reverse=True)[:2]
    if score_order(best_order) == score_order(second_order):
        raise EventFormatError(
            f"the column order is ambiguous: it could be {best_order} or {second_order}",
            "Name the columns in a header, or set data.columns (--columns).",
        )
    return best_order
