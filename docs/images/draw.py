"""Generates the documentation's figures from a network trained on simulated shapes.

Usage: python docs/images/draw.py
"""

import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

import hybridc
from hybridc.data import load_data
from hybridc.display.images import build_palette, compute_shade_levels
from hybridc.display.plots import ACCENT_COLOR, MUTED_COLOR, RC_PARAMS, WARNING_COLOR
from hybridc.graph import build_graph, load_spec
from hybridc.report.figures.rollout import draw_rollout

IMAGE_DIRECTORY = Path(__file__).parent
SHAPES_SPEC_PATH = IMAGE_DIRECTORY.parents[1] / "specs" / "shapes.yaml"
RASTER_ROW_COUNT = 24


def save_figure(figure: Figure, name: str) -> None:
    figure.savefig(IMAGE_DIRECTORY / f"{name}.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def draw_result(model: torch.nn.Module, x: torch.Tensor, class_names: list[str], label: int) -> None:
    """Plot the events, backbone spikes and class probabilities of `x`, a batch of one sample."""
    figure = Figure(figsize=(8.4, 2.6), layout="constrained")
    event_axes, raster_axes, class_axes = figure.subplots(1, 3, width_ratios=[2, 4, 1.6])
    event_axes.imshow(build_palette(4)[compute_shade_levels(x[0].sum(0).numpy(), 4) + 4], interpolation="none")
    event_axes.set(title=f"A moving {class_names[label]}", xlabel="events: ON orange, OFF blue", xticks=[], yticks=[])
    event_axes.spines[:].set_visible(True)

    rasters, duration_ms = model.backbone.raster(x), x.shape[1] * model.spec.input.dt_ms
    for layer_index, spikes in enumerate(rasters.values()):
        active_spikes = spikes[0].flatten(1)[:, spikes[0].flatten(1).any(0)]
        neuron_indices = torch.linspace(0, active_spikes.shape[1] - 1, RASTER_ROW_COUNT).long().unique()
        steps, rows = active_spikes[:, neuron_indices].nonzero().T
        times, heights = (steps + 0.5) * model.spec.input.dt_ms, layer_index + 0.1 + 0.8 * rows / RASTER_ROW_COUNT
        raster_axes.plot(times, heights, "s", markersize=1.3, color=ACCENT_COLOR)
        raster_axes.axhline(layer_index, color="#e6e9ed", linewidth=0.8)
    raster_axes.set_yticks(np.arange(len(rasters)) + 0.5, rasters)
    raster_axes.set(title="Spikes in the backbone", xlabel="time, ms", xlim=(0, duration_ms), ylim=(len(rasters), 0))

    class_axes.barh(class_names, model(x)[0].softmax(0), color=ACCENT_COLOR, height=0.6)
    class_count = len(class_names)
    class_axes.set(title="The head's prediction", xlabel="probability", xlim=(0, 1), ylim=(class_count - 0.5, -0.5))
    save_figure(figure, "result")


def draw_voltage(model: torch.nn.Module, x: torch.Tensor) -> None:
    """Plot one `lif` neuron of the first layer. Its voltage before leak and reset is derived from its state."""
    layer, outputs = model.backbone.layers["stem"], []
    with layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
        model(x)
    spikes, states = (torch.cat(part).flatten(1) for part in list(zip(*outputs, strict=True))[:2])
    threshold, beta = float(layer.threshold), float(layer.beta)
    voltages = (states + threshold * spikes) / beta
    drives = voltages - torch.cat([torch.zeros_like(states[:1]), states[:-1]])
    # Select a neuron with three non-consecutive spikes, so that each reset is visible.
    has_separate_spikes = (spikes.sum(0) == 3) & ~(spikes[1:] * spikes[:-1]).any(0)
    neuron = torch.where(has_separate_spikes, voltages.amax(0) - voltages.amin(0), torch.inf).argmin()
    times, spike_mask = np.arange(len(spikes)) * model.spec.input.dt_ms, spikes[:, neuron].numpy() > 0

    figure = Figure(figsize=(6.4, 2.9), layout="constrained")
    voltage_axes, input_axes = figure.subplots(2, 1, sharex=True, height_ratios=[2.4, 1])
    voltage_axes.axhline(threshold, color=MUTED_COLOR, linestyle="--", label="threshold")
    voltage_trace = torch.stack([voltages, voltages - threshold * spikes], 1)[..., neuron].flatten()
    voltage_axes.plot(times.repeat(2), voltage_trace, color=ACCENT_COLOR, label="voltage")
    spike_voltages = voltages[:, neuron].numpy()[spike_mask]
    voltage_axes.plot(times[spike_mask], spike_voltages, "o", color=WARNING_COLOR, label="spike")
    voltage_axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    voltage_axes.set(ylabel="voltage")
    input_axes.bar(times, drives[:, neuron], color=MUTED_COLOR, width=1.2)
    input_axes.set(ylabel="input", xlabel="time, ms")
    save_figure(figure, "voltage")


def draw_example_rollout() -> None:
    """Draw the rollout of the first spec in docs/concepts.md."""
    example = (IMAGE_DIRECTORY.parent / "concepts.md").read_text(encoding="utf-8").split("```yaml\n")[1].split("```")[0]
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory) / "example.yaml"
        spec_path.write_text(example, encoding="utf-8")
        graph = build_graph(load_spec(spec_path))
    (IMAGE_DIRECTORY / "rollout.svg").write_text(draw_rollout(graph), encoding="utf-8")


def main() -> None:
    draw_example_rollout()
    with tempfile.TemporaryDirectory() as directory:
        model = hybridc.load(hybridc.train(SHAPES_SPEC_PATH, out=Path(directory) / "run"))
    data = load_data(model.spec)
    label = data.class_names.index("triangle")
    x = data.validation.batch(np.flatnonzero(data.validation.targets == label)[:1]).to_dense()
    with torch.no_grad(), matplotlib.rc_context(RC_PARAMS | {"axes.titlesize": 10}):
        draw_result(model, x, data.class_names, label)
        draw_voltage(model, x)


if __name__ == "__main__":
    main()
