"""A run directory: the spec, weights, metrics and manifest of one training."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pydantic import ValidationError
from pydantic_core import to_json

from hybridc.data.manifest import Manifest
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.graph import load_spec
from hybridc.migrations import (
    FORMAT_VERSION,
    Record,
    migrate_checkpoint,
    migrate_manifest,
    migrate_origin,
    validate_version,
)
from hybridc.runs import stored
from hybridc.runs.archives import load_tensors, verify_archive
from hybridc.runs.overrides import apply_run_overrides, get_loading_fields
from hybridc.runs.records import Origin, RunMetrics
from hybridc.spec import Spec, dump_spec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from hybridc.model import Model

ORIGIN_FILE = "run.json"
MANIFEST_FILE = "manifest.json.gz"
SPEC_FILE = "spec.yaml"
WEIGHTS_FILE = "weights.pt"
CHECKPOINT_FILE = "checkpoint.pt"
METRICS_FILE = "metrics.json"
HISTORY_FILE = "history.csv"
_TRAINING_METRIC_TYPES = {"epochs": int, "best_epoch": int, "validation": dict, "history": list}


@dataclass(frozen=True)
class Run:
    """A handle to a run directory. Files are read on demand."""

    path: Path

    @classmethod
    def open(cls, directory: "str | PathLike[str] | Run") -> "Run":
        """Open a run that has completed at least one epoch.

        Args:
            directory: The run directory, or a `Run`.

        Raises:
            InputError: If the directory is not a run or has no weights.
        """
        run = directory if isinstance(directory, Run) else cls(Path(directory))
        if not (run.path / ORIGIN_FILE).is_file():
            remedy = "Specify a directory that `hybridc train` wrote, or one under a sweep's trials/."
            raise InputError(Diagnostic(f"not a run directory: {ORIGIN_FILE} is missing", remedy, run.path))
        if not (run.path / WEIGHTS_FILE).is_file():
            remedy = "Repeat the train command with --resume to complete an epoch."
            raise InputError(Diagnostic(f"this run has no {WEIGHTS_FILE}", remedy, run.path))
        return run

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def spec(self) -> Spec:
        return load_spec(self.path / SPEC_FILE, stored=True)

    @cached_property
    def origin(self) -> Origin:
        try:
            return Origin.model_validate(migrate_origin(stored.read_versioned_json(self.path / ORIGIN_FILE)))
        except ValidationError:
            raise stored.make_corrupt_file_error(self.path / ORIGIN_FILE, "fields are missing or invalid") from None

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest, or None if the run stores none."""
        if not (path := self.path / MANIFEST_FILE).exists():
            return None
        try:
            return Manifest.model_validate(migrate_manifest(json.loads(_read_manifest_json(path))))
        except (TypeError, ValueError):
            raise stored.make_corrupt_file_error(path, "fields are missing or invalid") from None

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes or of a regressor's outputs."""
        unnamed_count = getattr(self.spec.task, "outputs", 0) if not self.origin.class_names else 0
        return tuple(map(escape_control_characters, self.origin.class_names)) or get_default_names(unnamed_count)

    @property
    def has_default_names(self) -> bool:
        """Whether this is a saved or imported model without output names."""
        return not self.origin.split_digest and self.class_names == get_default_names(len(self.class_names))

    @property
    def metrics(self) -> RunMetrics:
        """The current content of metrics.json."""
        metrics = stored.read_json(path := self.path / METRICS_FILE)
        # The checksum is optional, so check the keys too. A saved model has no digest and no training metrics.
        expected_types = _TRAINING_METRIC_TYPES if self.origin.split_digest else {}
        if invalid_keys := [key for key, cls in expected_types.items() if not isinstance(metrics.get(key), cls)]:
            raise stored.make_corrupt_file_error(path, f"fields are missing or invalid: {', '.join(invalid_keys)}")
        return cast(RunMetrics, metrics)

    def verify_files(self) -> None:
        """Raise an InputError if the weights, the manifest or a JSON file exists and is corrupt."""
        if (weights_path := self.path / WEIGHTS_FILE).exists():
            verify_archive(stored.read_bytes(weights_path), weights_path)
        if (manifest_path := self.path / MANIFEST_FILE).exists():
            _read_manifest_json(manifest_path)
        for name in ORIGIN_FILE, METRICS_FILE:
            if (self.path / name).exists():
                stored.read_json(self.path / name)

    def write_definition(self, spec: Spec, origin: Origin, manifest_source: "Run | None" = None) -> None:
        """Write the spec, the origin and the origin's manifest.

        Args:
            spec: The resolved spec.
            origin: The run's origin.
            manifest_source: A run whose manifest file is hard-linked if it is identical, as for a sweep's trials.
        """
        stored.write_json(self.path / ORIGIN_FILE, origin.model_dump())
        stored.write_text(self.path / SPEC_FILE, dump_spec(spec))
        if origin.manifest is None:
            return
        record = {"version": FORMAT_VERSION, **origin.manifest.model_dump()}
        content = gzip.compress(to_json(record), compresslevel=3, mtime=0)
        with suppress(OSError):  # Not every file system supports hard links.
            if manifest_source and (manifest_source.path / MANIFEST_FILE).read_bytes() == content:
                os.link(manifest_source.path / MANIFEST_FILE, self.path / MANIFEST_FILE)
                return
        stored.write_bytes(self.path / MANIFEST_FILE, content)

    def write_results(self, metrics: RunMetrics, weights: bytes | None) -> None:
        """Write the weights, the history and the metrics.

        Args:
            metrics: The content of metrics.json, with at least one history row.
            weights: The serialized `state_dict`, or None to keep the existing weights file.
        """
        if weights is not None:
            stored.write_bytes(self.path / WEIGHTS_FILE, weights)
        history = metrics["history"]
        stored.write_csv(self.path / HISTORY_FILE, list(history[0]), history)
        stored.write_json(self.path / METRICS_FILE, metrics)

    def write_checkpoint(self, state: Mapping[str, object]) -> None:
        """Write the trainer `state` as the checkpoint."""
        stored.write_bytes(self.path / CHECKPOINT_FILE, serialize_tensors({"version": FORMAT_VERSION, **state}))

    def read_weights(self) -> "dict[str, Tensor]":
        """Return the stored `state_dict`, on the CPU."""
        return _read_tensors(self.path / WEIGHTS_FILE)

    def read_checkpoint(self) -> Record:
        """Return the stored trainer state, migrated to the current format."""
        state = _read_tensors(path := self.path / CHECKPOINT_FILE)
        validate_version(state, path)
        try:
            return migrate_checkpoint(state, self.spec.train.optimizer)
        except KeyError as error:
            raise stored.make_corrupt_file_error(path, f"the key {error} is missing") from None


def get_default_names(output_count: int) -> tuple[str, ...]:
    """Return the names "0", "1", ... for `output_count` unnamed outputs."""
    return tuple(map(str, range(output_count)))


def serialize_tensors(tensors: Mapping[str, object]) -> bytes:
    """Return `tensors` as a `torch.save` archive with CRCs."""
    import torch
    from torch.utils.serialization import config

    buffer = io.BytesIO()
    # The caller may have disabled the CRCs that loading verifies. torch adds `patch` to the module at run time.
    with config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(tensors, buffer)
    return buffer.getvalue()


def _read_manifest_json(path: Path) -> bytes:
    try:
        return gzip.decompress(stored.read_bytes(path))
    except (OSError, EOFError, zlib.error):
        raise stored.make_corrupt_file_error(path, "the gzip stream is corrupt") from None


def _read_tensors(path: Path) -> Record:
    return load_tensors(stored.read_bytes(path), path)


def _apply_manifest_limits(spec: Spec, manifest: Manifest | None) -> Spec:
    """Fill data.latest_start_ms and data.min_events, so that `model.spec` bins events as `run` and `eval` do."""
    if manifest is None:
        return spec
    latest_start_ms = None if manifest.latest_start_us is None else manifest.latest_start_us / 1000
    limits = {"latest_start_ms": latest_start_ms, "min_events": manifest.min_events}
    updates = {name: value for name, value in limits.items() if getattr(spec.data, name) is None}
    return spec.model_copy(update={"data": spec.data.model_copy(update=updates)})


def load(
    run: "str | PathLike[str]",
    backend: str = "auto",
    head: "nn.Module | None" = None,
    overrides: Mapping[str, object] | None = None,
    device: str = "cpu",
) -> "Model":
    """Load a run's model, in eval mode.

    Args:
        run: The run directory.
        backend: The backend's name, or "auto".
        head: Required if the run was trained with a PyTorch head: a module of the same architecture.
        overrides: Values by dotted field path, for fields that training does not fix.
        device: The device to move the model to.
    """
    import torch

    from hybridc.model import compile
    from hybridc.model.devices import find_device

    stored_run = Run.open(run)
    if stored_run.origin.has_custom_head and head is None:
        remedy = "Load it from Python with a module of the same architecture: hybridc.load(run, head=module)."
        raise InputError(Diagnostic("this run was trained with a head written in PyTorch", remedy, stored_run.path))
    with torch.random.fork_rng(devices=[]):
        spec = apply_run_overrides(stored_run.spec, overrides, get_loading_fields(stored_run.spec))
        model = compile(_apply_manifest_limits(spec, stored_run.manifest), backend=backend, head=head)
    try:
        model.load_state_dict(stored_run.read_weights())
    except (RuntimeError, TypeError) as error:
        cause = f"the weights do not match the network: {str(error).splitlines()[-1].strip()}"
        change = "override" if overrides else f"edit to {SPEC_FILE}"
        remedy = f"Undo any {change}; a changed network must be trained again."
        raise InputError(Diagnostic(cause, remedy, stored_run.path / WEIGHTS_FILE)) from None
    model.class_names = stored_run.class_names
    return model.to(find_device(device)).eval()
