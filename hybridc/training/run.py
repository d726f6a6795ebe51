"""Training into a run directory, from scratch or from its checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import cast

from torch import nn

from hybridc.data import load_data
from hybridc.data.datasets.sequences import SampleSource
from hybridc.data.events import Progress
from hybridc.data.splits.exposure import Lineage
from hybridc.errors import Diagnostic, InputError
from hybridc.graph import load_spec
from hybridc.runs import Origin, Run, get_default_output_directory, lock_output_directory, stored
from hybridc.runs.resume import load_resumed_spec
from hybridc.runs.run import CHECKPOINT_FILE, ORIGIN_FILE, SPEC_FILE, WEIGHTS_FILE
from hybridc.runs.source import build_origin, load_training_data, parse_data_argument, read_inherited_lineage
from hybridc.spec import Spec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.training.records import Checkpoint
from hybridc.training.trainer import Trainer

MUTABLE_FIELDS_ON_RESUME = {"data.path", "train.backend", "train.callbacks", "train.device", "train.epochs"}


def train(
    spec: str | Path | Mapping[str, YamlValue] | Spec,
    data: str | PathLike[str] | SampleSource = None,
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, YamlValue] | None = None,
    resume: bool = False,
    head: nn.Module | None = None,
    backend: str = "auto",
    progress: Progress | None = None,
    on_epoch: Callable[[Run, Trainer], None] | None = None,
) -> Run:
    """Train a spec and return its run, which `hybridc.load` and `hybridc.evaluate` accept.

    Args:
        spec: The path of a YAML spec, its content as a mapping, or a validated spec.
        data: The dataset's directory, a sequence of (events, label), or a dict of such sequences by split name.
            Defaults to the spec's dataset.
        out: The output directory. Defaults to runs/NAME, with a numeric suffix if that exists.
        overrides: Values that replace the spec's, by dotted field path.
        resume: Continue from the checkpoint in `out`, if there is one.
        head: A module that replaces the spec's head. Its input is (batch, intervals, channels, height, width).
        backend: The backend, or "auto" for `train.backend`.
        progress: Called while data is loaded and after each batch.
        on_epoch: Called before the first epoch, and after each epoch has been saved.
    """
    data_overrides, samples = parse_data_argument(data)
    spec_source, overrides = spec, {**(overrides or {}), **data_overrides}
    spec = load_spec(spec_source, overrides)
    run = Run(get_default_output_directory(spec.name, resume=resume) if out is None else Path(out))
    with lock_output_directory(run.path, ORIGIN_FILE, resume=resume):
        # A `Run` caches the files that it reads, so a separate instance reads those that `run` will overwrite.
        stored_run = Run(run.path) if (run.path / CHECKPOINT_FILE).exists() else None
        if stored_run:
            spec = load_resumed_spec(spec_source, overrides, stored_run.spec)
        elif (run.path / WEIGHTS_FILE).exists():
            cause = "the run is finished and has no checkpoint to resume; sweep trials and conversions store none"
            raise InputError(Diagnostic(cause, "Train into another directory with --out.", run.path))
        if stored_run and stored_run.manifest:  # use the stored lineage, since the source runs may have changed
            dataset = load_data(spec, samples, progress, lineage=read_inherited_lineage(stored_run))
        else:
            dataset = load_training_data(spec, samples, progress)
        trainer = Trainer(spec, dataset, head, backend, resume=stored_run is not None)
        origin = build_origin(dataset, has_custom_data=samples is not None, has_custom_head=head is not None)
        if stored_run:
            _validate_resume(stored_run, trainer, origin)
            _restore_checkpoint(stored_run, trainer)
            if stored_run.manifest and origin.manifest:  # preserve the lineage from the start of the run
                update = {"unverified_validation": origin.manifest.unverified_validation}
                origin = origin.model_copy(update={"manifest": stored_run.manifest.model_copy(update=update)})
        run.write_definition(spec, origin)
        trainer.folder = run.path
        with closing(trainer):
            while True:
                if on_epoch:
                    on_epoch(run, trainer)
                if trainer.finished:
                    return run
                trainer.run_epoch(progress)
                # If the process is killed between these writes, `_restore_checkpoint` regenerates the results.
                run.write_checkpoint(trainer.state_dict())
                run.write_results(trainer.get_metrics(), trainer.serialize_selected_weights())


def _validate_resume(run: Run, trainer: Trainer, origin: Origin) -> None:
    """Raise an InputError if the spec, data, head or teacher differs from that with which `run` was started."""
    remedy = f"Resume with the run's spec, {run.path / SPEC_FILE}, or train into another directory with --out."
    differences = stored.iterate_differences(run.spec.model_dump(), trainer.spec.model_dump())
    diagnostics = [
        Diagnostic(f"this run has {field_path} = {stored_value}, not {requested_value}", remedy, run.path)
        for field_path, stored_value, requested_value in differences
        if field_path not in MUTABLE_FIELDS_ON_RESUME
    ]
    if diagnostics:
        raise InputError(*diagnostics)
    has_other_samples = run.manifest and origin.manifest and run.manifest.digest != origin.manifest.digest
    if has_other_samples or run.origin.model_dump() != origin.model_dump():
        remedy = "Pass the original data and head, or train into another directory with --out."
        raise InputError(Diagnostic("this run was started with other data or another head", remedy, run.path))
    teacher_path = trainer.train_config.teacher
    if teacher_path and _has_new_exposure(Run(teacher_path), trainer.data.lineage):
        cause = "the teacher has seen samples that it had not seen when the run was started"
        remedy = "Restore the original teacher, or train into another directory."
        raise InputError(Diagnostic(cause, remedy, teacher_path))


def _restore_checkpoint(run: Run, trainer: Trainer) -> None:
    """Load the checkpoint of `run` into `trainer`, and rewrite the run's results from it."""
    checkpoint = cast(Checkpoint, run.read_checkpoint())
    try:
        trainer.load_state_dict(checkpoint)
    except (KeyError, RuntimeError):
        raise stored.make_corrupt_file_error(run.path / CHECKPOINT_FILE, "it belongs to another network") from None
    epoch_count, requested_count = len(trainer.history), trainer.train_config.epochs
    if epoch_count > requested_count:
        cause = f"this run has already trained for {epoch_count} epochs, and train.epochs is {requested_count}"
        raise InputError(Diagnostic(cause, f"Set train.epochs to {epoch_count} or more.", run.path))
    run.write_results(trainer.get_metrics(), trainer.serialize_selected_weights())


def _has_new_exposure(teacher: Run, lineage: Lineage) -> bool:
    """Return whether `teacher` has seen recordings that the stored `lineage` does not list.

    The teacher is reloaded on resume, so a different run at its path would otherwise bypass the lineage.
    """
    if not teacher.manifest or not lineage.complete:
        return False
    teacher_recordings = teacher.manifest.get_run_lineage().get_exposure("test").recordings
    return not teacher_recordings.keys() <= lineage.get_exposure("test").recordings.keys()
