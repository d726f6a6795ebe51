"""Export of a trained network to files for other runtimes."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

from hybridc.emit.source import emit_torch, is_unedited
from hybridc.errors import Diagnostic, HybridcError, InputError, require_packages
from hybridc.files import write_atomically
from hybridc.graph import Graph

if TYPE_CHECKING:
    from torch import Tensor

type ExportFormat = Literal["torch", "onnx", "nir"]

FORMAT_VERSION = 1


class NetworkMetadata(TypedDict):
    """The content of network.json, as docs/export.md describes it."""

    version: int
    name: str
    input_shape: tuple[int, int, int]
    dt_ms: float
    steps: int
    steps_per_frame: int
    standardized_frames: int
    intervals: Sequence[tuple[int, int]]
    stream_reset: bool
    class_names: list[str]


def build_export_files(
    graph: Graph,
    weights: Mapping[str, "Tensor"],
    export_format: ExportFormat,
    class_names: Sequence[str] = (),
    importer: str | None = None,
) -> dict[str, bytes]:
    """Return the content of each file of an export, by file name.

    Args:
        graph: Network to export.
        weights: The model's `state_dict`.
        export_format: Target format.
        class_names: Names of the classes or outputs, for network.json.
        importer: For NIR, the library that must run the file correctly.

    Raises:
        HybridcError: If the format cannot represent the network, or needs a package that is not installed.
    """
    if graph.head.module and export_format in ("torch", "onnx"):
        cause = f"a plug-in head cannot be exported to {export_format}"
        raise HybridcError(f"{cause}\n  Export only the backbone, for example with --to nir.")
    if export_format == "torch":
        import torch

        torch.save(dict(weights), buffer := io.BytesIO())
        files = {"model.py": emit_torch(graph).encode(), "weights.pt": buffer.getvalue()}
    elif export_format == "onnx":
        require_packages("ONNX export", "onnx", "onnx", "onnxscript")
        from hybridc.emit.onnx_steps import emit_onnx

        files = emit_onnx(graph, weights)
    else:
        require_packages("NIR export", "nir", "nir")
        from hybridc.emit.nir.graph import emit_nir

        files = {"backbone.nir": emit_nir(graph, weights, importer)}
    return files | build_network_file(graph, class_names)


def build_network_file(graph: Graph, class_names: Sequence[str]) -> dict[str, bytes]:
    """Return the name and content of network.json, which every export includes.

    Args:
        graph: Network to describe.
        class_names: Names of the classes or outputs.
    """
    metadata: NetworkMetadata = {
        "version": FORMAT_VERSION,
        "name": graph.name,
        "input_shape": graph.backbone.input_shape,
        "dt_ms": graph.dt_ms,
        "steps": graph.steps,
        "steps_per_frame": graph.steps_per_frame,
        "standardized_frames": graph.standardized_frames,
        "intervals": graph.intervals,
        "stream_reset": graph.stream_reset,
        "class_names": list(class_names),
    }
    return {"network.json": (json.dumps(metadata, indent=2) + "\n").encode()}


def write_files(directory: Path, files: Mapping[str, bytes], *, force: bool = False) -> None:
    """Write all files, or none if one of them would overwrite content that cannot be regenerated.

    Args:
        directory: Output directory.
        files: Content by file name.
        force: Overwrite any existing file.

    Raises:
        InputError: If a file exists and cannot be replaced.
    """
    for name, content in files.items():
        if not force and (directory / name).exists() and not _is_replaceable(directory / name, content):
            remedy = "Choose another directory with --out, or add --force to overwrite the file."
            raise InputError(Diagnostic("output file already exists", remedy, directory / name))
    for name, content in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _is_replaceable(path: Path, content: bytes) -> bool:
    existing_content = path.read_bytes()
    if path.suffix == ".svg":
        return b'class="hybridc"' in existing_content
    # A model.py next to a weights.pt belongs to an export, which another network's source would break.
    is_standalone_source = path.suffix == ".py" and not path.with_name("weights.pt").exists()
    return existing_content == content or (
        is_standalone_source and is_unedited(existing_content.decode(errors="replace"))
    )
