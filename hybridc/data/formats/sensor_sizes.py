"""Sensor sizes that a file implies through a system ID, or stores as a named width and height."""

import re
from collections.abc import Mapping

import numpy as np

from hybridc.data.events import Size
from hybridc.data.formats.base import LazyArray

VGA, HVGA, HD = (480, 640), (360, 480), (720, 1280)
# Prophesee's system IDs, as OpenEB assigns them.
GEN3_SYSTEM_IDS = (0x15, 0x17, 0x19, 0x1D, 0x21, 0x97, 0x99, 0xA1)
GEN31_SYSTEM_IDS = (0x1C, 0x22, 0x23, 0x28, 0x29, 0xA2)
GEN4_SYSTEM_IDS = (0x1A, 0x1E, 0x1F, 0x27, 0x2E, 0x30, 0x31, 0x32, 0x3A)  # Gen4.0, Gen4.1 and IMX636
GENX320_SYSTEM_IDS = (0x3B, 0x40)
SYSTEM_SIZES = (
    dict.fromkeys(GEN3_SYSTEM_IDS + GEN31_SYSTEM_IDS, VGA)
    | dict.fromkeys(GEN4_SYSTEM_IDS, HD)
    | dict.fromkeys(GENX320_SYSTEM_IDS, (320, 320))
)
# Sensors with exposure measurement, by the low 16 bits of the subsystem ID. OpenEB defines no size for Gen3.1's.
SUBSYSTEM_SIZES = {0x0403: HVGA, 0x0503: HVGA, 0x0C03: None}
SIDE_PATTERNS = (r"(?:sensor[ _]?)?(?:height|size_?y)", r"(?:sensor[ _]?)?(?:width|size_?x)")


def get_system_size(header: str) -> Size | None:
    """Return the size for the `system_ID` in a RAW `header`, or None if the ID is unknown or not Prophesee's."""
    system_id = re.search(r"(?im)^% system_id (\d{1,10})", header)
    integrators = re.findall(r"(?im)^% \w*integrator_name (\S+)", header)
    if not system_id or any(name.lower() != "prophesee" for name in integrators):
        return None
    size = SYSTEM_SIZES.get(int(system_id[1]))
    subsystem_id = re.search(r"(?im)^% sub_?system_id (\d{1,10})", header)
    return SUBSYSTEM_SIZES.get(int(subsystem_id[1]) & 0xFFFF, VGA) if subsystem_id and size == VGA else size


def find_size_in_text(text: str) -> Size | None:
    """Return the size in a `text` with comments such as `# width: 304, height: 240`."""
    height, width = (re.search(rf"(?i)\b{side}\s*[:= ]\s*(\d{{1,9}})(?![.,]?\d)", text) for side in SIDE_PATTERNS)
    return (int(height[1]), int(width[1])) if height and width else None


def find_size_in_scalars(values: Mapping[str, LazyArray], table_path: str) -> Size | None:
    """Return the width and height that are nearest to an event table: in its group, or else in a parent group.

    Args:
        values: A file's arrays and attributes by path.
        table_path: The table's path in the file.
    """
    parts = table_path.split("/") if table_path else []
    for depth in range(len(parts), -1, -1):
        prefix = re.escape("".join(f"{part}/" for part in parts[:depth]))
        height, width = (_find_integer(values, f"{prefix}(?i:{side})") for side in SIDE_PATTERNS)
        if height and width:
            return height, width
    return None


def _find_integer(values: Mapping[str, LazyArray], path_pattern: str) -> int | None:
    for path, array in values.items():
        if re.fullmatch(path_pattern, path) and array.size == 1 and array.dtype.kind in "iuf":
            value = np.ravel(array[...])[0].item()
            if value >= 1 and float(value).is_integer():
                return int(value)
    return None
