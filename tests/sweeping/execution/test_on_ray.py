"""End-to-end sweeps on Ray, each in a subprocess. Every Ray instance uses hybridc's loopback settings."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from hybridc.graph import load_spec
from hybridc.runs import Run
from hybridc.sweeping import open_results
from hybridc.sweeping.execution.cluster import create_private_home, get_loopback_environment
from support.nmnist_server import serve_nmnist
from support.tiny_training import COUNT_TASK_SPEC, DIRECTORY_SPEC, read_csv_rows, wait_until, write_dataset, write_sweep

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")]

LR_SPACE = {"train.lr": {"low": 1e-3, "high": 3e-2, "log": True}}
TORCH_BACKEND = {"train.backend": "torch"}  # avoids kernel compilation
HYBRIDC_COMMAND = [sys.executable, "-m", "hybridc"]
SWEEP_COMMAND = [*HYBRIDC_COMMAND, "sweep"]
CALLBACK_PLUGIN_SOURCE = """
import os, pathlib, hybridc

@hybridc.callback
class ExitProcess:
    def on_start(self, trainer):
        os._exit(1)

@hybridc.callback
class WriteRelativePath:
    def on_start(self, trainer):
        pathlib.Path("callback.txt").write_text(trainer.folder.name)
"""
# This script imports Ray before the sweep, and starts a second Ray session after it.
PYTHON_API_SCRIPT = """
import os, sys, ray, hybridc
from rich.console import Console
from hybridc.report.terminal.sweep import SweepDisplay
from hybridc.sweeping.execution.cluster import open_ray_session

initial_environment = dict(os.environ)
display = SweepDisplay(Console(stderr=True))
hybridc.sweep(sys.argv[1], out=sys.argv[2], resume=True, on_change=display.update_results)
with open_ray_session(None, "cpu"):
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
names = {*initial_environment, *os.environ}
changed_names = {name for name in names if initial_environment.get(name) != os.environ.get(name)}
assert not [name for name in changed_names if name == "HOME" or name.startswith(("RAY_AUTH", "TUNE"))], changed_names
"""


class ProcessTracker:
    """Starts each process in a new POSIX session, whose ID identifies all of its descendants."""

    def __init__(self, home):
        self.home, self.session_ids = home, set()
        self.environment = {**os.environ, "HOME": str(home), "OMP_NUM_THREADS": "1"}

    def start_process(self, *command, env=None, **options):
        popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        process = subprocess.Popen(
            list(map(str, command)), env=self.environment | (env or {}), **popen_options, **options
        )
        self.session_ids.add(process.pid)
        return process

    def run_process(self, *command, **options):
        process = self.start_process(*command, **options)
        stdout, stderr = process.communicate(timeout=900)
        assert process.returncode == 0 and "Traceback" not in stderr, stdout + stderr
        return stdout, stderr

    def list_live_processes(self):
        live_processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if process.status() != psutil.STATUS_ZOMBIE and os.getsid(process.pid) in self.session_ids:
                    live_processes.append(process)
        return live_processes


@pytest.fixture
def tracker(tmp_path):
    (tmp_path / "home").mkdir()
    tracker = ProcessTracker(tmp_path / "home")
    yield tracker
    for process in tracker.list_live_processes():
        with suppress(psutil.Error):
            process.kill()


def build_strace_command(log_path):
    """Return a command prefix that logs the socket calls of a process tree, or skip the test without strace."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    syscalls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-e", syscalls, "-s", "0", "-o", log_path]


def read_ip_addresses(log_path):
    """Return the IP addresses in an strace log, except IPv6 loopback."""
    matches = re.findall(r'inet_addr\("([^"]*)"|inet_pton\(AF_INET6, "([^"]*)"', log_path.read_text())
    return {(ipv4 or ipv6).removeprefix("::ffff:") for ipv4, ipv6 in matches} - {"::1"}


def read_trial_rows(directory):
    return read_csv_rows(directory / "trials.csv") if (directory / "trials.csv").exists() else []


def find_training_workers(processes):
    workers = []
    for process in processes:
        with suppress(psutil.Error):
            if "Worker.train" in " ".join(process.cmdline()):
                workers.append(process)
    return workers


def test_sweep_with_relative_paths_and_crashing_worker_uses_only_loopback(tracker, tmp_path):
    (tmp_path / "callbacks.py").write_text(CALLBACK_PLUGIN_SOURCE)
    space = {"train.callbacks": [["ExitProcess"], ["WriteRelativePath"]]}
    search = {"sampler": "grid", "finalists": {"count": 1, "seeds": 1}}
    write_sweep(
        tmp_path / "project", space, DIRECTORY_SPEC, set=TORCH_BACKEND, search=search, resources={"parallel": 1}
    )
    working_directory = tmp_path / "work"
    output_directory = working_directory / "runs" / "first"
    write_dataset(working_directory / "data")

    command = [*HYBRIDC_COMMAND, "--plugin", "../callbacks.py", "sweep", "../project/search.yaml"]
    command += ["--data", "./data", "--out", "./runs/first"]
    stdout, _ = tracker.run_process(*build_strace_command(tmp_path / "trace"), *command, cwd=working_directory)
    assert read_ip_addresses(tmp_path / "trace") == {"127.0.0.1"}
    assert not tracker.list_live_processes()
    assert {path.name for path in tracker.home.iterdir()} <= {".cache", ".config"}  # matplotlib's font cache
    assert "Pareto front" in stdout and "Finalists" in stdout
    rows = read_trial_rows(output_directory)
    assert [row["state"] for row in rows] == ["failed", "complete"]
    assert "worker was lost" in rows[0]["cause"] and rows[1]["test_accuracy"]
    assert (working_directory / "callback.txt").read_text() == "001"


def test_interrupted_sweep_neither_loses_nor_repeats_trials(tracker, tmp_path):
    strace_command = build_strace_command(tmp_path / "trace")
    output_directory = tmp_path / "out"
    path = write_sweep(
        tmp_path,
        LR_SPACE,
        set=TORCH_BACKEND | {"train.epochs": 10},
        search={"trials": 6, "finalists": False},
        resources={"parallel": 1},
    )
    command, previous_rows = [*SWEEP_COMMAND, path, "--out", output_directory, "--resume"], []
    for send_signal in (lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGKILL)):
        process = tracker.start_process(*command)
        wait_until(lambda: len(read_trial_rows(output_directory)) > len(previous_rows), process)
        send_signal(process.pid)
        stderr = process.communicate()[1]
        assert process.returncode and "Traceback" not in stderr, stderr
        assert ("add --resume" in stderr) == (process.returncode != -signal.SIGKILL)
        # After SIGKILL, Ray's agents retry reporting for 60 s. The sweep resumes without waiting for them.
        is_killed = process.returncode == -signal.SIGKILL
        wait_until(
            lambda is_killed=is_killed: (
                not (
                    find_training_workers(tracker.list_live_processes()) if is_killed else tracker.list_live_processes()
                )
            )
        )
        # Mask the columns that later trials change.
        rows = [
            row | dict.fromkeys(["pareto", "tied_with_best"], "masked") for row in read_trial_rows(output_directory)
        ]
        assert all(row in rows for row in previous_rows)
        previous_rows[:] = rows
    assert len(previous_rows) < 6

    process = tracker.start_process(*strace_command, sys.executable, "-c", PYTHON_API_SCRIPT, path, output_directory)
    wait_until(lambda: find_training_workers(tracker.list_live_processes()), process)[0].kill()
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert read_ip_addresses(tmp_path / "trace") == {"127.0.0.1"}
    assert not (tracker.home / ".ray").exists() and (output_directory / "report.html").exists()
    rows = read_trial_rows(output_directory)
    assert [row["state"] for row in rows] == ["complete"] * 6
    assert len({row["train.lr"] for row in rows}) == 6
    assert "trial 5 complete" in stderr
    for row in previous_rows:
        assert rows[int(row["trial"])]["seconds"] == row["seconds"]
        assert f"trial {row['trial']} complete" not in stderr
    wait_until(lambda: not tracker.list_live_processes(), timeout_s=120)


def test_two_node_cluster_loads_plugins_and_survives_node_loss(tracker, tmp_path, root):
    (tmp_path / "ray").mkdir()
    loopback_environment, output_directory = get_loopback_environment(), tmp_path / "out"
    cluster_process = tracker.start_process(
        sys.executable,
        root / "tests" / "support" / "two_ray_nodes.py",
        env=loopback_environment | create_private_home(tmp_path / "ray"),
        stdin=subprocess.PIPE,
    )
    address, worker_raylet_pid = cluster_process.stdout.readline().split()
    assert address.startswith("127.0.0.1:")
    spec = COUNT_TASK_SPEC | {
        "train": {"epochs": 40, "callbacks": ["CallRecorder"], "metrics": ["mean_target"], "backend": "torch"}
    }
    path = write_sweep(tmp_path, LR_SPACE, spec, search={"trials": 5, "finalists": False})
    command = [*HYBRIDC_COMMAND, "--plugin", root / "tests" / "plugins" / "toy_plugin.py", "sweep"]
    process = tracker.start_process(
        *command, path, "--out", output_directory, "--address", address, env=loopback_environment
    )
    wait_until(
        lambda: (
            read_trial_rows(output_directory)
            and find_training_workers(psutil.Process(int(worker_raylet_pid)).children())
        ),
        process,
    )
    print(file=cluster_process.stdin, flush=True)
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert [row["state"] for row in read_trial_rows(output_directory)] == ["complete"] * 5
    for row in read_trial_rows(output_directory):
        assert Run(output_directory / row["run"]).metrics["epochs"] == 40 and row["miscount"]
        assert json.loads((output_directory / row["run"] / "calls.json").read_text()) == ["start", *range(1, 41), "end"]
    assert cluster_process.poll() is None and not psutil.pid_exists(int(worker_raylet_pid))
    cluster_process.communicate()


@pytest.mark.full
def test_default_nmnist_sweep_downloads_once_and_completes(tracker, tmp_path, root):
    with serve_nmnist(tmp_path, per_class=2) as server:
        tracker.run_process(*SWEEP_COMMAND, root / "sweeps" / "nmnist.yaml", env=server.environment, cwd=tmp_path)
    assert sorted(server.requests) == ["/test.zip", "/train.zip"]
    results = open_results(tmp_path / "runs" / "sweep-nmnist")
    assert len(results.trials) == results.sweep.config.search.trials
    assert {trial.state for stage in results.stages for trial in stage} == {"complete"}
    assert [len(stage) for stage in results.stages] == [40, 8, 3]
    assert {path.parent.parent.name for path in results.path.rglob("test.json")} == {"finalists"}
    assert load_spec(results.path / "best.yaml").data.limit is None
