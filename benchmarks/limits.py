"""Benchmarks of memory, start-up time, thread scaling, sparse scenes, streaming and the commands."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import hybridc
from benchmarks.cases import ALL_NEURON_PARAMETERS, CASES, Case
from benchmarks.matrix import build_backbone, export_weights, rebuild_model
from benchmarks.timing import (
    PeakMemory,
    build_inference_step,
    build_training_step,
    measure_best_seconds,
    measure_seconds,
    run_in_subprocess,
)
from hybridc.data import open_recording
from hybridc.graph import load_spec
from hybridc.streaming import Playback
from hybridc.tasks.detect.datasets.wall import Scene

DETECTORS = ("wall", "vgg", "densenet")
SPEC_PATH = Path(__file__).parent.parent / "specs" / "densenet.yaml"


def _measure_step_memory(case, weights, events):
    model = rebuild_model(case, weights)
    step = build_training_step(model, model.backbone, events)
    memory = PeakMemory()
    step()
    return {
        "seconds": measure_seconds(step),
        "above_idle_mb": memory.get_increase_mb(),
        "process_mb": memory.get_peak_mb(),
    }


def measure_memory(data_directory):
    """Return the time and memory of a training step for increasing sample lengths."""
    cases = {
        "150 steps": CASES["learned"],
        "1,500 steps": replace(CASES["learned"], steps=1500),
        "5,000 steps at 128x128, batch 2": Case(
            data="dvs128", steps=5000, batch=2, learn=ALL_NEURON_PARAMETERS, rate=0.002
        ),
    }
    benchmarks = ((name, case, *case.build_model_and_input(data_directory)) for name, case in cases.items())
    return {
        name: run_in_subprocess(_measure_step_memory, case, export_weights(model), events)
        for name, case, model, events in benchmarks
    }


def _measure_first_step_overhead(case, weights, events, setup, cache_directory):
    os.environ.update(HYBRIDC_CACHE=cache_directory, TORCHINDUCTOR_CACHE_DIR=cache_directory)
    model = rebuild_model(case, weights)
    x = events if setup == "events" else events.to_dense()
    step = build_training_step(model, build_backbone(model, setup, case.batch), x)
    return measure_seconds(step) - measure_seconds(step)


def measure_startup(data_directory):
    """Return the seconds by which the first training step exceeds the second, with a cold and a warm cache."""
    case = replace(CASES["learned"], batch=8)
    model, events = case.build_model_and_input(data_directory)
    with tempfile.TemporaryDirectory() as cache_directory:
        return {
            f"{setup}, {state}": run_in_subprocess(
                _measure_first_step_overhead, case, export_weights(model), events, setup, cache_directory
            )
            for setup in ("events", "sj-compiled")
            for state in ("new", "cached")
        }


def measure_thread_scaling(data_directory):
    """Return the speedup of two threads over one."""
    model, events = CASES["learned"].build_model_and_input(data_directory)
    result = {}
    for name, build_step in {"train": build_training_step, "infer": build_inference_step}.items():
        times = []
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            times.append(measure_best_seconds(build_step(model, model.backbone, events)))
        result[name] = times[0] / times[1]
    return result


def measure_sparse_scene(data_directory):
    """Time inference at 640x480 with N-MNIST digits that tile the entire sensor, and a twentieth of it."""
    case = replace(CASES["vga"], steps=150)
    digits = replace(CASES["fixed"], batch=20 * 14).load_recordings(data_directory)
    for index, events in enumerate(digits):
        events["x"] += index % 20 * 606 // 19
        events["y"] += index // 20 * 34
    model = hybridc.compile(case.build_spec())
    model.backbone.load_state_dict(CASES["fixed"].build_model_and_input(data_directory)[0].backbone.state_dict())
    result = {}
    for name, recordings in {"busy": digits, "twentieth": digits[10::20]}.items():
        x = hybridc.EventBatch.from_events([merge_recordings(recordings)], model.spec)
        result[f"{name}_seconds"] = measure_best_seconds(build_inference_step(model, model.backbone, x))
    return result | {"ratio": result["twentieth_seconds"] / result["busy_seconds"]}


def merge_recordings(recordings):
    events = np.concatenate(recordings)
    return events[events["t"].argsort(kind="stable")]


def measure_streaming(data_directory):
    """Return the real-time factors of streaming a recording from its file. Classifiers use one thread."""
    result, default_thread_count = {}, torch.get_num_threads()
    digits, cars = (
        Case(data=name, steps=15_000, batch=1).load_recordings(data_directory)[0] for name in ("nmnist", "ncars")
    )
    wall = Scene("test").simulate_events()
    networks = {
        "34x34": (Case(learn=ALL_NEURON_PARAMETERS).build_spec(), digits, 1),
        "120x100": (Case(data="ncars", steps=100, learn=ALL_NEURON_PARAMETERS).build_spec(), cars, 1),
        **{
            name: (SPEC_PATH.parent / "detect" / f"{name}.yaml", wall[wall["t"] < 2e6], default_thread_count)
            for name in DETECTORS
        },
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (spec, events, thread_count) in networks.items():
            torch.set_num_threads(thread_count)
            torch.manual_seed(0)
            model = hybridc.compile(spec).eval()
            samples = [events[events["t"] >= start] for start in np.linspace(0, events["t"][-1] / 2, 4, dtype=int)]
            calibration_spec = load_spec(model.spec, {"data.time_origin": "first_event"})
            model.backbone.calibrate(hybridc.EventBatch.from_events(samples, calibration_spec))
            np.save(path := Path(temporary_directory) / "recording.npy", events)
            playbacks = [Playback(model, open_recording(path)) for _ in range(2)]
            for playback in playbacks:
                deque(playback, maxlen=0)
            result[name] = max(playback.real_time_factor for playback in playbacks)
    torch.set_num_threads(default_thread_count)
    return result


def _time_command(*arguments):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hybridc", *map(str, arguments)], capture_output=True, check=True)
    return time.perf_counter() - start_time


def measure_commands(data_directory):
    """Time the commands including start-up, and compare an epoch of `train` with its model calls."""
    data, epoch_count = data_directory / "nmnist", 6
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = Path(temporary_directory) / "run"
        result = {"compile": _time_command("compile", SPEC_PATH)}
        train_options = ["--data", data, "--set", f"train.epochs={epoch_count}", "--out", run]
        result["train"] = _time_command("train", SPEC_PATH, *train_options)
        result["eval"] = _time_command("eval", run)
        result["epochs"] = json.loads((run / "metrics.json").read_text())["seconds"]
        return result | _measure_epoch_overhead(data, Path(temporary_directory) / "timed", epoch_count)


def _measure_epoch_overhead(data, output_directory, epoch_count):
    """Return the seconds per epoch, including checkpoints, and their ratio to the time in forward and backward."""
    model_seconds, timestamps = [0.0], []

    def add_timer(function):
        def call_timed(*arguments, **options):
            start_time = time.perf_counter()
            result = function(*arguments, **options)
            model_seconds[0] += time.perf_counter() - start_time
            return result

        return call_timed

    def on_epoch(_, trainer):
        if not timestamps:
            trainer.model.backbone.rollout = add_timer(trainer.model.backbone.rollout)
            trainer.model.head.forward = add_timer(trainer.model.head.forward)
        timestamps.append((time.perf_counter(), model_seconds[0]))

    with mock.patch.object(torch.Tensor, "backward", add_timer(torch.Tensor.backward)):
        hybridc.train(SPEC_PATH, data, output_directory, overrides={"train.epochs": epoch_count}, on_epoch=on_epoch)
    total_seconds, call_seconds = (end - start for start, end in zip(timestamps[1], timestamps[-1], strict=True))
    return {"epoch": total_seconds / (epoch_count - 1), "epoch_over_model_calls": total_seconds / call_seconds}


LIMITS = {
    "memory": measure_memory,
    "start": measure_startup,
    "threads": measure_thread_scaling,
    "scene": measure_sparse_scene,
    "live": measure_streaming,
    "commands": measure_commands,
}
