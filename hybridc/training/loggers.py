"""Callbacks that log the spec and each epoch's history row to an experiment tracker."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hybridc.errors import HybridcError, require_packages
from hybridc.runs.stored import write_text
from hybridc.spec.parsing.yaml_text import YamlMapping

if TYPE_CHECKING:
    from hybridc.training.records import HistoryRow
    from hybridc.training.trainer import Trainer

MAX_MLFLOW_KEY_LENGTH = 250


class TensorBoard:
    """Writes the history as TensorBoard scalars.

    Args:
        log_dir: A directory in which each run gets a subdirectory. Defaults to tensorboard/ in the run directory.
    """

    def __init__(self, log_dir: str | None = None) -> None:
        require_packages("The tensorboard callback", "tensorboard", "tensorboardX")
        self._log_dir = log_dir

    def on_start(self, trainer: "Trainer") -> None:
        from tensorboardX import SummaryWriter

        if self._log_dir:
            directory = Path(self._log_dir).expanduser() / _get_run_name(trainer)
        else:
            directory = (trainer.folder or Path()) / "tensorboard"
        # `purge_step` discards an epoch that was logged but not checkpointed, since a resume repeats it.
        # File names have a resolution of one second, so without the suffix a resume could overwrite the previous file.
        first_epoch = len(trainer.history) + 1
        self._writer = SummaryWriter(str(directory), purge_step=first_epoch, filename_suffix=f".{first_epoch:06}")

    def on_epoch(self, trainer: "Trainer", row: "HistoryRow") -> None:
        for name, value in _get_scalars(row).items():
            self._writer.add_scalar(name, value, row["epoch"])
        self._writer.flush()

    def on_end(self, trainer: "Trainer") -> None:
        self._writer.close()


class MLflow:
    """Logs the spec as MLflow parameters and the history as metrics.

    Args:
        tracking_uri: The tracking server or directory. Defaults to MLflow's own setting.
        experiment: The experiment's name. Defaults to the spec's `name`.
    """

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        require_packages("The mlflow callback", "mlflow", "mlflow")
        self._tracking_uri, self._experiment_name = tracking_uri, experiment

    def on_start(self, trainer: "Trainer") -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # permits a directory as `tracking_uri`
        import mlflow
        from mlflow.entities import Param

        with _translate_startup_errors(
            "mlflow", "Check `tracking_uri` or MLFLOW_TRACKING_URI.", mlflow.MlflowException
        ):
            self._client = client = mlflow.MlflowClient(self._tracking_uri)
            if run_id := _read_run_id(trainer, "mlflow"):
                self._run_id = run_id
                client.update_run(run_id, "RUNNING")
                return
            name = self._experiment_name or trainer.spec.name
            if not client.get_experiment_by_name(name):
                try:
                    client.create_experiment(name)
                except mlflow.MlflowException:  # a concurrent trial may have created it
                    if not client.get_experiment_by_name(name):
                        raise
            experiment_id = client.get_experiment_by_name(name).experiment_id
            self._run_id = client.create_run(experiment_id, run_name=_get_run_name(trainer)).info.run_id
            fields = _flatten_fields(trainer.spec.model_dump(mode="json", by_alias=True))
            client.log_batch(self._run_id, params=[Param(format_mlflow_key(key), str(value)) for key, value in fields])
        _write_run_id(trainer, "mlflow", self._run_id)

    def on_epoch(self, trainer: "Trainer", row: "HistoryRow") -> None:
        for name, value in _get_scalars(row).items():
            self._client.log_metric(self._run_id, format_mlflow_key(name), value, step=row["epoch"])

    def on_end(self, trainer: "Trainer") -> None:
        self._client.set_terminated(self._run_id, "FINISHED" if trainer.finished else "KILLED")


class WeightsAndBiases:
    """Logs the spec as a Weights & Biases config and the history as metrics.

    Args:
        project: The project, as in `wandb.init`.
        entity: The user or team, as in `wandb.init`.
        mode: The mode, such as "offline", as in `wandb.init`.
    """

    def __init__(self, project: str | None = None, entity: str | None = None, mode: str | None = None) -> None:
        require_packages("The wandb callback", "wandb", "wandb")
        self._init_options: YamlMapping = {"project": project, "entity": entity, "mode": mode}

    def on_start(self, trainer: "Trainer") -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if trainer.folder:
            trainer.folder.mkdir(parents=True, exist_ok=True)
        run_id = _read_run_id(trainer, "wandb")
        remedy = "Check `project` and `entity`. Set WANDB_API_KEY, or set the callback's `mode: offline`."
        with _translate_startup_errors("wandb", remedy, wandb.Error, ValueError):
            self._run = wandb.init(
                **self._init_options,
                name=_get_run_name(trainer),
                dir=trainer.folder,
                config=trainer.spec.model_dump(mode="json", by_alias=True),
                id=run_id,
                resume="allow" if run_id else None,
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # console capture would corrupt the progress bars
            )
        _write_run_id(trainer, "wandb", self._run.id)

    def on_epoch(self, trainer: "Trainer", row: "HistoryRow") -> None:
        self._run.log(_get_scalars(row), step=row["epoch"], commit=True)

    def on_end(self, trainer: "Trainer") -> None:
        self._run.finish()


def format_mlflow_key(name: str) -> str:
    """Return `name` as a key of an MLflow parameter or metric: at most 250 alphanumerics, spaces and `_-./`.

    The operators of an edge pattern are replaced with words. After any other change, a checksum of `name` is appended
    to keep the keys unique.

    Args:
        name: A dotted field path or a metric name.
    """
    expanded_name = name.replace("->", " to ").replace("*", "_any_")
    # Slashes are valid only in normalized relative paths, and colons not on Windows.
    key = re.sub(r"[^\w.\- /]|(?<!\w)/|/(?!\w)|^\.", "_", expanded_name)
    if key == expanded_name and len(key) <= MAX_MLFLOW_KEY_LENGTH:
        return key
    suffix = f"-{zlib.crc32(name.encode()):08x}"
    return key[: MAX_MLFLOW_KEY_LENGTH - len(suffix)] + suffix


@contextmanager
def _translate_startup_errors(tracker: str, remedy: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise an exception of `error_types` as a HybridcError with `remedy`."""
    try:
        yield
    except error_types as error:
        raise HybridcError(f"the {tracker} callback cannot start: {error}\n  {remedy}") from None


def _get_run_name(trainer: "Trainer") -> str:
    """Return the run directory's name, SWEEP-NUMBER for a trial, or SWEEP-finalist-NUMBER for a finalist."""
    if trainer.folder is None:
        return "run"
    directory = trainer.folder.resolve()
    separator = {"trials": "-", "finalists": "-finalist-"}.get(directory.parent.name)
    return f"{directory.parent.parent.name}{separator}{directory.name}" if separator else directory.name


def _read_run_id(trainer: "Trainer", tracker: str) -> str | None:
    """Return the tracker's ID of the run that `trainer` resumes, or None for a new run."""
    path = trainer.folder / f"{tracker}.id" if trainer.folder and trainer.history else None
    return path.read_text("utf-8") if path and path.is_file() else None


def _write_run_id(trainer: "Trainer", tracker: str, run_id: str) -> None:
    if trainer.folder:
        write_text(trainer.folder / f"{tracker}.id", run_id)


def _get_scalars(row: "HistoryRow") -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "epoch" and isinstance(value, int | float)}


def _flatten_fields(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flatten_fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
