"""The TensorBoard, MLflow and Weights & Biases loggers.

Their libraries may send telemetry, so they are imported only inside a loopback-only network namespace.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from hybridc.training.loggers import format_mlflow_key
from support.tiny_training import TINY_SPEC, read_csv_rows

pytestmark = pytest.mark.slow

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]

INVALID_KEYS = ["f1@5", "f1#5", "a//b", "a/", "/a", "../a", "a/./b", "b[12]->pool?", "x" * 300, "x" * 301]

TRAINING_SCRIPT = """
import fcntl, json, pathlib, socket, struct, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: bring loopback up

import hybridc

def raise_interrupt(run, trainer):
    if trainer.history:
        raise KeyboardInterrupt

spec = json.loads(sys.argv[1])
try:
    hybridc.train(spec, out="run", on_epoch=raise_interrupt)
except KeyboardInterrupt:
    hybridc.train(spec, out="run", resume=True)
"""

LOG_READER_SCRIPTS = {
    "tensorboard": """
from tensorboardX.proto.event_pb2 import Event
points = []
for file in sorted(pathlib.Path("run/tensorboard").iterdir()):
    records = file.read_bytes()
    while records:  # Record layout: length, checksum, event, checksum.
        length = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "train_loss"]
""",
    "mlflow": """
import mlflow
client = mlflow.MlflowClient(spec["train"]["callbacks"][0]["tracking_uri"])
(run,) = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
assert (run.info.status, run.info.run_name, run.data.params["train.epochs"]) == ("FINISHED", "run", "2")
assert run.data.params["backbone.edges._any_ to _any_.delay"] == "2"
from mlflow.utils.validation import _validate_metric_name
for key in json.loads(sys.argv[2]):
    _validate_metric_name(key)
points = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train_loss")]
""",
    "wandb": """
from wandb.proto.wandb_internal_pb2 import Record
files, points = sorted(pathlib.Path("run/wandb").glob("offline-run-*/*.wandb")), []
assert len({file.name for file in files}) == 1, "a resumed run must keep its ID"
for file in files:
    records = file.read_bytes()[7:]
    while records:  # Record header: checksum, length, kind. Kind 1 is an unfragmented record.
        length, kind = struct.unpack_from("<HB", records, 4)
        record, records = Record.FromString(records[7 : 7 + length] if kind == 1 else b""), records[7 + length :]
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        points += [(row["_step"], row["train_loss"])] if row else []
""",
}


@pytest.mark.parametrize(
    ("package", "callback"),
    [
        ("tensorboardX", {"kind": "tensorboard"}),
        ("mlflow", {"kind": "mlflow", "tracking_uri": "sqlite:///mlflow.db"}),
        pytest.param("mlflow", {"kind": "mlflow", "tracking_uri": "mlruns"}, marks=pytest.mark.full),
        ("wandb", {"kind": "wandb", "mode": "offline"}),
    ],
)
def test_tracker_logs_each_epoch_once_across_resume(package, callback, root, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    try:
        subprocess.run([*UNSHARE_COMMAND, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace can be created, and the library may send telemetry")
    spec = TINY_SPEC | {"train": {"epochs": 2, "batch_size": 16, "callbacks": [callback]}}
    spec["backbone"] = TINY_SPEC["backbone"] | {"edges": {"*->*": {"delay": 2}}}
    output_statement = "pathlib.Path('points.json').write_text(json.dumps(sorted(points)))"
    script = TRAINING_SCRIPT + LOG_READER_SCRIPTS[callback["kind"]] + output_statement
    environment = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(root)}
    mlflow_keys = [format_mlflow_key(key) for key in INVALID_KEYS]
    command = [*UNSHARE_COMMAND, sys.executable, "-c", script, json.dumps(spec), json.dumps(mlflow_keys)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    epochs, losses = zip(*json.loads((tmp_path / "points.json").read_text()), strict=True)
    assert epochs == (1, 2)
    expected_losses = [float(row["train_loss"]) for row in read_csv_rows(tmp_path / "run" / "history.csv")]
    assert losses == pytest.approx(expected_losses)


def test_mlflow_keys_stay_distinct_and_valid_keys_are_unchanged():
    keys = {format_mlflow_key(name) for name in INVALID_KEYS}
    assert len(keys) == len(INVALID_KEYS) and max(map(len, keys)) == 250
    assert format_mlflow_key("validation/größe_1.a-b") == "validation/größe_1.a-b"
