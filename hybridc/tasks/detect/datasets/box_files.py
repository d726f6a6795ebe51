"""Parses box label files: timed boxes as CSV or Prophesee arrays, and single-window boxes as VOC XML or YOLO text."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from hybridc.data.datasets.annotations import Annotations
from hybridc.data.events import EventFormatError, Size, attach_file_context, open_text
from hybridc.data.formats.arrays import translate_numpy_errors
from hybridc.data.parsing.columns import COLUMN_NAME_PATTERNS, TIME_UNIT_PATTERNS
from hybridc.data.parsing.label_tables import MAX_LABEL_FILE_BYTES, MAX_PREAMBLE_LINES, LabelTable, split_cells
from hybridc.spec.data import DataSpec

MAX_NORMALIZED_COORDINATE = 2  # above 1, because a box may extend beyond the sensor
_COLUMN_PATTERNS = {
    "t": rf"({COLUMN_NAME_PATTERNS['t']})( \w+)?",
    "x0": "x|x ?min|x[01]|left",
    "y0": "y|y ?min|y[01]|top",
    "x1": "x ?max|x2|right",
    "y1": "y ?max|y2|bottom",
    "w": "w|width",
    "h": "h|height",
    "class": "class|label|category|(class|label|category) ?(id|name)|name",
}
_NEGATIVE_SIZE_MESSAGE = ("a box has a negative width or height", "Specify the top left corner first.")
_VOC_REMEDY = "Export the labels again as Pascal VOC."


@dataclass(frozen=True)
class BoxLabels:
    """The boxes of one recording.

    Attributes:
        source: Path of the label file, or name of the sample, for error messages.
        boxes: Rows of (x0, y0, x1, y1), of shape `(rows, 4)`.
        classes: Class name of each row. A row whose class is "" has no box, and only marks its time as labeled.
        times: Unconverted time of each row, of shape `(rows,)`. If None, the boxes apply to the end of the recording.
        time_unit: Unit of `times`, or None if the file does not specify it.
        image_size: The (height, width) to which the coordinates refer, if the file specifies it.
        has_class_column: If false, all boxes have the class "0".
        difficult_flags: Whether each row is marked as difficult. Empty if the format has no such flag.
        table: The parsed header, if the label file is a text table.
    """

    source: str
    boxes: np.ndarray
    classes: Sequence[str]
    times: np.ndarray | None = None
    time_unit: str | None = None
    image_size: Size | None = None
    has_class_column: bool = True
    difficult_flags: Sequence[bool] = ()
    table: LabelTable | None = None

    @property
    def is_normalized(self) -> bool:
        """Whether the coordinates are fractions of the sensor size, which is assumed if all are very small."""
        return 0 < self.boxes.max(initial=0) <= MAX_NORMALIZED_COORDINATE


class _Header(NamedTuple):
    column_indices: dict[str, int]
    """The column of each key of `_COLUMN_PATTERNS` that is present."""
    time_unit: str | None


def read_labels(path: Path) -> BoxLabels:
    """Read a box label file, whose format is determined by its name.

    Args:
        path: A .xml, .txt, .csv, .tsv or .npy file.

    Raises:
        InputError: If the file is malformed or too large.
    """
    suffix = path.suffix.lower()
    readers = {".xml": _read_voc, ".txt": _read_yolo, ".csv": _read_table, ".tsv": _read_table, ".npy": _read_array}
    reader = _read_table if suffix == ".txt" and is_timed_box_file(path) else readers[suffix]
    with attach_file_context(path):
        if path.stat().st_size > MAX_LABEL_FILE_BYTES:
            cause = f"the label file exceeds the limit of {MAX_LABEL_FILE_BYTES >> 20} MB"
            raise EventFormatError(cause, "Split the recording into shorter ones.")
        return reader(path)


def is_timed_box_file(path: Path) -> bool:
    """Return whether a file is named like a file of timed boxes.

    Args:
        path: The file, which is not opened.
    """
    is_dsec_file = path.name == "tracks.npy" and path.parent.parent.name == "object_detections"
    return is_dsec_file or bool(re.search(r"(^|[_.-])(b?box(es)?|labels)$", path.stem, re.IGNORECASE))


def normalize_class_name(value: object) -> str:
    """Convert a class label to a string, such that 3, 3.0 and "03" all become "3".

    Args:
        value: A class name or a class index.
    """
    text = str(value).strip()
    return str(int(match[1])) if (match := re.fullmatch(r"(\d{1,9})([.,]0*)?", text)) else text


def read_box_annotations(labels: BoxLabels, recording_name: str, annotations: Annotations, data_spec: DataSpec) -> None:
    """Read the split and the subject from the columns or array fields of a label file that do not describe boxes.

    Args:
        labels: The parsed label file.
        recording_name: Name of the catalog entry that the file labels.
        annotations: The collection to update.
        data_spec: The spec's `data` section.
    """
    path = Path(labels.source)
    if table := labels.table:
        annotations.read_label_file(table, recording_name, _find_track_columns(table.names))
    elif path.suffix.lower() == ".npy" and data_spec.extended_layouts:
        rows = np.lib.format.open_memmap(path, mode="r")
        names = rows.dtype.names or ()
        used_indices = [*header.column_indices.values()] if (header := _parse_header(names)) else []

        def read_values(index: int) -> list[str]:
            values = np.unique(rows[names[index]]).tolist()
            return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]

        annotations.read_array(path, names, used_indices, read_values, recording_name, _find_track_columns(names))


def _find_track_columns(names: Sequence[str]) -> list[int]:
    """Return the indices of columns such as person_id, which in a box file identify an object and not a subject."""
    return [index for index, name in enumerate(names) if re.match("(?i)person|individual|pid", name)]


def _iterate_nonblank_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        lines = [line.rstrip("\r\n") for line in file]
    return ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip(" \t,;|\"'"))


def _parse_number(text: str | None, description: str, line_number: int | None = None) -> float:
    try:
        if math.isfinite(value := float((text or "").replace(",", "."))):
            return value
    except ValueError:
        pass
    raise EventFormatError(f"{description} is {(text or '').strip()[:40]!r}", "Use a finite number.", line_number)


def _validate_box(corners: list[float], line_number: int | None = None) -> list[float]:
    if corners[2] < corners[0] or corners[3] < corners[1]:
        raise EventFormatError(*_NEGATIVE_SIZE_MESSAGE, line_number)
    return corners


def _compute_corners[T: (float, np.ndarray)](columns: Mapping[str, T]) -> list[T]:
    """Return [x0, y0, x1, y1] from `columns`, which has either both corners, or one corner and the size."""
    x0, y0 = columns["x0"], columns["y0"]
    return [x0, y0, columns["x1"], columns["y1"]] if "y1" in columns else [x0, y0, x0 + columns["w"], y0 + columns["h"]]


def _read_voc(path: Path) -> BoxLabels:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise EventFormatError(f"invalid XML: {error}", _VOC_REMEDY) from None
    if root.tag.lower() != "annotation":
        raise EventFormatError(
            f"the root element is <{root.tag}>; expected <annotation>, as in a VOC file", _VOC_REMEDY
        )
    objects, corner_tags = root.findall("object"), ("xmin", "ymin", "xmax", "ymax")
    boxes = [
        _validate_box([_parse_number(element.findtext(f"bndbox/{tag}"), tag) for tag in corner_tags])
        for element in objects
    ]
    classes = [normalize_class_name(element.findtext("name", "")) for element in objects]
    if "" in classes:
        raise EventFormatError("an <object> has no name", "Specify the class of each object in <name>.")
    height, width = (int(_parse_number(root.findtext(f"size/{tag}") or "0", tag)) for tag in ("height", "width"))
    return BoxLabels(
        str(path),
        np.reshape(boxes, (-1, 4)),
        classes,
        image_size=(height, width) if min(height, width) > 0 else None,
        difficult_flags=[_parse_difficult_flag(element.findtext("difficult", "")) for element in objects],
    )


def _parse_difficult_flag(text: str) -> bool:
    if (value := text.strip().lower()) not in ("1", "true", "0", "false", "", "unspecified"):
        raise EventFormatError(f"<difficult> is {value[:40]!r}", "Use 0 or 1.")
    return value in ("1", "true")


def _read_yolo(path: Path) -> BoxLabels:
    boxes, classes = [], []
    for line_number, line in _iterate_nonblank_lines(path):
        if line.lstrip().startswith("#"):
            continue
        separator_pattern = r"[\s;]+" if len(line.split()) > 4 or ";" in line else ","
        fields = [field.rstrip(",") for field in re.split(separator_pattern, line.strip(" \t,;"))]
        if len(fields) != 5 or not (class_name := normalize_class_name(fields[0])).isdecimal():
            remedy = "A YOLO line has five fields: class index, center x, center y, width and height."
            raise EventFormatError(f"invalid YOLO box {line.strip()[:60]!r}", remedy, line_number)
        x, y, width, height = [_parse_number(field, "a coordinate", line_number) for field in fields[1:]]
        if max(x + width / 2, y + height / 2) > MAX_NORMALIZED_COORDINATE:
            cause = "the box is in pixels; expected coordinates from 0 to 1"
            raise EventFormatError(cause, "Divide YOLO boxes by the sensor's width and height.", line_number)
        boxes.append(_validate_box([x - width / 2, y - height / 2, x + width / 2, y + height / 2], line_number))
        classes.append(class_name)
    return BoxLabels(str(path), np.reshape(boxes, (-1, 4)), classes)


def _parse_header(names: Sequence[str]) -> _Header | None:
    """Identify the columns of timed boxes among `names`. Return None if a required column is missing."""
    normalized_names = [" ".join(re.findall(r"[^\W_]+", name.lower())).removesuffix(" px") for name in names]
    if {"x1", "x2"} <= {*normalized_names} or "x0" not in normalized_names:
        patterns = _COLUMN_PATTERNS
    else:
        patterns = _COLUMN_PATTERNS | {"x0": "x0", "y0": "y0", "x1": "x1", "y1": "y1"}
    matching_indices = {
        role: [index for index, name in enumerate(normalized_names) if re.fullmatch(pattern, name)]
        for role, pattern in patterns.items()
    }
    column_indices = {role: indices[0] for role, indices in matching_indices.items() if indices}
    roles = column_indices.keys()
    if not {"t", "x0", "y0"} <= roles or not ({"w", "h"} <= roles or {"x1", "y1"} <= roles):
        return None
    if duplicates := [indices for indices in matching_indices.values() if len(indices) > 1]:
        cause = f"the columns {' and '.join(names[index] for index in duplicates[0])} specify the same field"
        raise EventFormatError(cause, "Keep only one of them.")
    time_name = normalized_names[column_indices["t"]]
    units = (unit for unit, pattern in TIME_UNIT_PATTERNS.items() if re.search(rf" ({pattern})$", time_name))
    return _Header(column_indices, next(units, None))


def _open_box_table(path: Path) -> tuple[LabelTable, _Header]:
    """Find the header among the first lines of a text file of timed boxes."""
    for line_number, line in islice(_iterate_nonblank_lines(path), MAX_PREAMBLE_LINES):
        separator = next((character for character in ";\t|," if line.count(character) >= 4), " ")
        names = split_cells(line.lstrip("#% "), separator, line_number)
        if header := _parse_header(names):
            return LabelTable(path, line_number, separator, header.column_indices, {}, tuple(names)), header
    remedy = "Add a header with the columns t, x, y, w, h and class, or with xmin, ymin, xmax and ymax for the box."
    raise EventFormatError("the file has no header with the columns of timed boxes", remedy)


def _read_table(path: Path) -> BoxLabels:
    table, header = _open_box_table(path)
    coordinate_roles = [role for role in header.column_indices if role not in ("t", "class")]
    times, boxes, classes, decimal_marks = [], [], [], set[str]()
    for line_number, row in table.iterate_rows():
        numeric_text = " ".join(row[role] for role in ("t", *coordinate_roles))
        decimal_marks |= {".", ","} & set(numeric_text)
        if len(decimal_marks) > 1 or (table.separator == "," and re.search(r"\d,\d{3}\b", numeric_text)):
            remedy = "Write numbers without thousands separators, and with a single kind of decimal mark."
            raise EventFormatError("a point or comma in this row could be a thousands separator", remedy, line_number)
        times.append(_parse_number(row["t"], "the time", line_number))
        if not any(row[role] for role in row if role != "t"):
            boxes.append([0.0] * 4)
            classes.append("")
            continue
        coordinates = {role: _parse_number(row[role], "a coordinate", line_number) for role in coordinate_roles}
        boxes.append(_validate_box(_compute_corners(coordinates), line_number))
        classes.append(normalize_class_name(row.get("class", 0)))
        if not classes[-1]:
            remedy = "Specify a class, or leave all cells except the time empty."
            raise EventFormatError("the box has no class", remedy, line_number)
    return BoxLabels(
        str(path),
        np.reshape(boxes, (-1, 4)),
        classes,
        np.array(times),
        header.time_unit,
        has_class_column="class" in header.column_indices,
        table=table,
    )


def _read_array(path: Path) -> BoxLabels:
    with translate_numpy_errors():
        rows = np.lib.format.open_memmap(path, mode="r")
    names = rows.dtype.names or ()
    if (header := _parse_header(names)) is None or any(rows.dtype[name].shape for name in names):
        cause = "the array lacks the scalar fields t, x, y, w, h and class_id"
        raise EventFormatError(cause, "Save it as a structured array in Prophesee's format.")
    columns = {role: np.array(rows[names[index]]).reshape(-1) for role, index in header.column_indices.items()}
    classes = [normalize_class_name(value) for value in columns.pop("class", np.zeros(rows.size)).astype(str)]
    if any(column.dtype.kind not in "iuf" or not np.isfinite(column).all() for column in columns.values()):
        raise EventFormatError("a time or a coordinate is not a finite number", "Remove those boxes.")
    boxes = np.stack(_compute_corners({role: column.astype(float) for role, column in columns.items()}), 1)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise EventFormatError(*_NEGATIVE_SIZE_MESSAGE)
    time_unit = header.time_unit or ("us" if columns["t"].dtype.kind != "f" else None)
    has_class_column = "class" in header.column_indices
    return BoxLabels(str(path), boxes, classes, columns["t"], time_unit, has_class_column=has_class_column)
