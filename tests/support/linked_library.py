"""Helpers that link an exported library with a C driver program and compare its output with the model's."""

import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch

from hybridc.backends.library import build_library_files
from hybridc.emit.exports import write_files
from support.engine_checks import build_model_pair, make_random_input

RESET_COMMAND, COUNTS_COMMAND = -1, -2

# Reads int32 commands from stdin. A nonnegative command is the number of events that follow, which form one step.
DRIVER_SOURCE = """
#include <stdio.h>
#include <string.h>
#include "backbone.h"

enum { RESET_COMMAND = -1, COUNTS_COMMAND = -2, GUARD_BYTE = 0xA5 };

static unsigned char memory[BACKBONE_MEMORY_BYTES + 65];
static uint32_t neurons[BACKBONE_OUTPUT_SIZE];
static float values[BACKBONE_OUTPUT_SIZE], output[BACKBONE_OUTPUT_SIZE];

int main(void) {
    memset(memory, GUARD_BYTE, sizeof memory);
    if (backbone_create(memory, BACKBONE_MEMORY_BYTES - 1) || backbone_create(NULL, sizeof memory)) return 1;
    backbone *state = backbone_create(memory + 1, BACKBONE_MEMORY_BYTES);
    backbone_event event;
    backbone_event out_of_bounds[] = {{BACKBONE_INPUT_WIDTH, 0, 0}, {0, BACKBONE_INPUT_HEIGHT, 0}, {0, 0, 65535}};
    if (backbone_spikes(state, neurons, NULL) || backbone_push(state, out_of_bounds, 3)) return 2;
    int32_t command;
    while (fread(&command, sizeof command, 1, stdin)) {
        if (command == RESET_COMMAND) {
            backbone_push(state, &(backbone_event){0, 0, 0}, 1);
            backbone_reset(state);
            continue;
        } else if (command == COUNTS_COMMAND) {
            backbone_counts(state, output);
        } else {
            while (command--)
                if (!fread(&event, sizeof event, 1, stdin) || backbone_push(state, &event, 1) != 1) return 3;
            backbone_advance(state);
            memset(output, 0, sizeof output);
            size_t spike_count = backbone_spikes(state, neurons, values);
            if (spike_count != backbone_spikes(state, neurons, NULL)) return 4;
            while (spike_count--) output[neurons[spike_count]] = values[spike_count];
        }
        fwrite(output, sizeof output, 1, stdout);
    }
    for (int offset = 1; offset <= 64; offset++)
        if (memory[BACKBONE_MEMORY_BYTES + offset] != GUARD_BYTE) return 5;
    return memory[0] != GUARD_BYTE;
}
"""


def build_calibrated_model(spec, seed=0, density=0.1):
    """Return a model in eval mode, and the input on which it is calibrated."""
    model = build_model_pair(spec, seed)[0].eval()
    x = make_random_input(model, seed, batch_size=2, density=density)
    model.backbone.calibrate(x, 0.1)
    return model, x


def require_toolchain(cpu):
    """Return the compiler command and the emulator command for `cpu`, or skip the test if they are unavailable."""
    if cpu.startswith("x86") and (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("requires Linux on x86-64")
    compiler, emulator = (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]) if cpu == "aarch64" else (["cc"], [])
    if missing_programs := [program for program in (compiler[0], *emulator) if not shutil.which(program)]:
        pytest.skip(f"requires {' and '.join(missing_programs)}")
    return compiler, emulator


def assert_library_matches_model(model, x, directory, cpu="native", tolerance=0):
    """Assert that the library reproduces the model's output at each step, and its sum over each half of a sample."""
    compiler, emulator = require_toolchain(cpu)
    write_files(directory, build_library_files(model.graph, model.backbone.layers, cpu), force=True)
    (directory / "main.c").write_text(DRIVER_SOURCE)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run([*compiler, *flags, "main.c", "backbone.o", "-lm", "-o", "main"], cwd=directory, check=True)
    raster = model.backbone.raster(x)
    outputs = torch.cat([raster[name].flatten(2) for name in model.graph.backbone.outputs], 2).numpy()
    commands, expected = [], []
    for sample, sample_outputs in zip(model.backbone.preprocess_input(x).long().numpy(), outputs, strict=True):
        for frames, frame_outputs in zip(np.array_split(sample, 2), np.array_split(sample_outputs, 2), strict=True):
            for frame in frames:
                events = np.argwhere(frame).repeat(frame[frame > 0], 0)[:, ::-1].astype(np.uint16)
                commands += [np.int32(len(events)), events]
            commands.append(np.int32(COUNTS_COMMAND))
            expected += [*frame_outputs, frame_outputs.sum(0)]
        commands.append(np.int32(RESET_COMMAND))
    stdin = b"".join(command.tobytes() for command in commands)
    result = subprocess.run([*emulator, directory / "main"], input=stdin, capture_output=True, check=True)
    assert np.any(expected)
    actual = np.frombuffer(result.stdout, np.float32).reshape(len(expected), -1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
