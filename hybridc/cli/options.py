"""The options that several commands share, and their validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybridc.errors import Diagnostic, HybridcError, InputError

if TYPE_CHECKING:
    from hybridc.spec import Spec

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="A.B=VALUE", help="Override a field of the file. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DataPath = Annotated[Path | None, typer.Option("--data", help="The dataset's directory; overrides data.path.")]
Force = Annotated[bool, typer.Option("--force", help="Replace existing files of the same names, even edited ones.")]
Backend = Annotated[str, typer.Option(help="The backend of the backbone: auto, event, triton or torch.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps.")]
Resume = Annotated[bool, typer.Option("--resume", help="Resume the run or sweep in the output directory.")]
OutputDirectory = Annotated[Path | None, typer.Option("--out", help="The output directory. Default: under runs/.")]
TimeUnit = Annotated[
    str | None,
    typer.Option(metavar="s|ms|us|ns", help="The time unit, for text files and arrays that do not specify it."),
]
ColumnOrder = Annotated[
    str | None, typer.Option(metavar="txyp", help="The column order, for text files and arrays that do not specify it.")
]
Camera = Annotated[
    str | None, typer.Option(help="The camera to read from a multi-camera file: a part of its path or topic.")
]
Sensor = Annotated[
    tuple[int, int] | None,
    typer.Option(metavar="HEIGHT WIDTH", help="The sensor's size, if the files do not specify it."),
]
Raster = Annotated[
    tuple[str, float] | None,
    typer.Option(metavar="AXES MS", help="Read arrays as dense rasters with these axes and this step, as in: tx 5."),
]


def parse_override_options(
    assignments: list[str] | None, options: Mapping[str, object] | None = None
) -> dict[str, Any]:
    """Parse the `--set` options, and reject any that conflicts with another option of the command.

    Args:
        assignments: The A.B=VALUE strings.
        options: The values of the command's options that correspond to a field, by dotted field path.
    """
    from hybridc.spec import parse_overrides
    from hybridc.spec.parsing.document import normalize_key

    overrides = parse_overrides(assignments)
    for field_path in overrides:
        if (option_value := (options or {}).get(normalize_key(field_path))) not in (None, "auto"):
            cause = f"--set {field_path}: another option already sets it to {option_value}"
            raise InputError(Diagnostic(cause, "Specify only one of them."))
    return overrides


def load_spec_with_overrides(
    file: Path, assignments: list[str] | None, options: Mapping[str, object] | None = None
) -> "Spec":
    """Load a spec with the command's overrides, and reject an override that has no effect.

    Args:
        file: The spec file.
        assignments: The A.B=VALUE strings of `--set`.
        options: As in `parse_override_options`.
    """
    from hybridc.graph import load_spec
    from hybridc.graph.overrides import check_override_effect

    overrides = parse_override_options(assignments, options)
    option_overrides = {
        field_path: str(value) for field_path, value in (options or {}).items() if value not in (None, "auto")
    }
    spec = load_spec(file, overrides | option_overrides)
    try:
        original_spec = load_spec(file) if overrides else spec
    except InputError:
        return spec  # The file is valid only with the overrides.
    for field_path in overrides:
        check_override_effect(original_spec, [spec], field_path)
    return spec


def check_image_path(path: Path | None, *suffixes: str, force: bool) -> None:
    """Reject an output image path that has an unsupported suffix, or would be overwritten without `--force`.

    Args:
        path: The output file, or None.
        suffixes: The supported suffixes.
        force: Whether an existing file may be replaced.
    """
    if path and path.suffix.lower() not in suffixes:
        raise HybridcError(f"{path}: the file name must end in {' or '.join(suffixes)}")
    if path and path.exists() and not force:
        raise InputError(Diagnostic("the output file already exists", "Specify another path, or add --force.", path))
