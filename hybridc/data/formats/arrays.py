"""Readers for NumPy, HDF5 and MATLAB files."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from hybridc.data.events import EventFormatError, Size
from hybridc.data.formats.base import Decoder, translate_library_errors
from hybridc.data.formats.sensor_sizes import SIDE_PATTERNS
from hybridc.data.formats.tables import Arrays, build_array_decoder
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import require_packages

if TYPE_CHECKING:
    import h5py

MAX_ARCHIVE_BYTES = 1 << 32
MAX_STRUCT_DEPTH = 8
ECF_FILTER = 0x8ECF


def translate_numpy_errors() -> AbstractContextManager[None]:
    """Return a context that converts NumPy's exceptions to an `EventFormatError`."""
    remedy = "It is truncated, has another format, or contains Python objects. Save numeric arrays with numpy.save."
    return translate_library_errors("a NumPy file", remedy)


def open_npy(path: Path, options: ReaderOptions) -> Decoder:
    """Open the .npy file `path` as a memory map, with the reader `options`."""

    def map_file() -> Arrays:  # A new mapping releases the pages that were read before.
        with translate_numpy_errors():
            return {"": np.lib.format.open_memmap(path, mode="r")}

    cached_arrays = map_file() if path.stat().st_size < 1 << 24 else None
    return build_array_decoder("NumPy", lambda: nullcontext(lambda: cached_arrays or map_file()), options)


def open_npz(path: Path, options: ReaderOptions) -> Decoder:
    """Load the .npz archive `path`, with the reader `options`."""
    with translate_numpy_errors(), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
            raise EventFormatError(
                "it unpacks to more than 4 GiB", "Save it as .npy, which is read in constant memory."
            )
        with np.load(path, allow_pickle=False) as content:
            arrays = {name: np.asarray(array) for name, array in content.items()}
    return build_array_decoder("NumPy", lambda: nullcontext(lambda: arrays), options)


def open_mat(path: Path, options: ReaderOptions) -> Decoder:
    """Open the MATLAB file `path`, with the reader `options`.

    Version 7.3 is read in chunks as HDF5. Earlier versions are loaded into memory.
    """
    with path.open("rb") as file:
        if file.read(10) == b"MATLAB 7.3":
            return open_hdf5(path, options)
    require_packages("reading MATLAB files", "formats", "scipy")
    from scipy.io import loadmat

    def iterate_leaves(struct: dict[str, object], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
        for name, value in struct.items():
            if isinstance(value, dict) and prefix.count("/") < MAX_STRUCT_DEPTH:
                yield from iterate_leaves(value, f"{prefix}{name}/")
            elif isinstance(value, np.ndarray | int | float):
                yield prefix + name, np.asarray(value)

    with translate_library_errors("a MATLAB file"):
        arrays = dict(iterate_leaves(loadmat(path, simplify_cells=True), ""))
    return build_array_decoder("MATLAB", lambda: nullcontext(lambda: arrays), options)


@contextmanager
def open_hdf5_arrays(path: Path) -> "Iterator[tuple[Arrays, h5py.File]]":
    """Open the HDF5 file `path`, and yield its datasets by name and its handle. External links are not followed."""
    import h5py

    arrays = {}

    def collect_dataset(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None and not (item.external or item.is_virtual):
            arrays[name] = item
            properties = item.id.get_create_plist()
            for index in range(properties.get_nfilters()):
                if not h5py.h5z.filter_avail(filter_id := properties.get_filter(index)[0]):
                    _load_filter(filter_id)

    with translate_library_errors("HDF5"), h5py.File(path, "r") as file:
        file.visititems(collect_dataset)
        yield arrays, file


def _load_filter(filter_id: int) -> None:
    if filter_id == ECF_FILTER:
        remedy = (
            "Convert it with Metavision's `metavision_file_to_dat -i FILE`, or use the .raw file that it came from."
        )
        raise EventFormatError("its events are in Prophesee's proprietary ECF compression", remedy)
    require_packages("this HDF5 file's compression", "formats", "hdf5plugin")
    import hdf5plugin  # noqa: F401 - importing it registers its filters


def open_hdf5(path: Path, options: ReaderOptions) -> Decoder:
    """Open the HDF5 file `path`, with the reader `options`."""

    @contextmanager
    def open_arrays() -> Iterator[Callable[[], Arrays]]:
        with open_hdf5_arrays(path) as (arrays, _):
            yield lambda: arrays

    with open_hdf5_arrays(path) as (arrays, file):
        size, attributes = _parse_sensor_size(file.attrs), _read_size_attributes(file, arrays)
    return build_array_decoder("HDF5", open_arrays, options, size, attributes)


def _read_size_attributes(file: "h5py.File", arrays: Arrays) -> Arrays:
    """Return the attributes named like a width or a height, of the datasets `arrays` and of their groups."""
    node_paths = {str(node) for path in arrays for node in (path, *PurePosixPath(path).parents)}
    return {
        str(PurePosixPath(node_path, name)): np.asarray(file[node_path].attrs[name])
        for node_path in node_paths
        for name in file[node_path].attrs
        if re.fullmatch("|".join(SIDE_PATTERNS), str(name), re.IGNORECASE)
    }


def _parse_sensor_size(attributes: "h5py.AttributeManager") -> Size | None:
    if geometry := re.search(r"(\d{1,9})x(\d{1,9})", str(attributes.get("geometry"))):  # Prophesee
        return int(geometry[2]), int(geometry[1])
    if "height" in attributes and "width" in attributes:
        return int(attributes["height"]), int(attributes["width"])
    return None
