"""The networks and recordings of the timing benchmarks."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import hybridc

SENSOR_SIZES = {"nmnist": [34, 34], "ncars": [100, 120], "vga": [480, 640], "dvs128": [128, 128], "davis": [240, 240]}
SENSOR_SIZES["row"] = [1, 700]  # the central 25x28 pixels of N-MNIST as one row, a substitute for audio recordings
ALL_NEURON_PARAMETERS = ("threshold", "tau_mem", "tau_syn")


@dataclass(frozen=True)
class Case:
    """A network, its input and its firing rate."""

    family: str = "densenet"
    growth: int = 8
    layers: int = 2
    data: str = "nmnist"
    steps: int = 150
    batch: int = 32
    learn: tuple = ()
    tau_syn_ms: float = 0
    surrogate: dict = field(default_factory=lambda: {"kind": "triangle", "width": 1.0})
    skip_delay: int = 1
    rate: float = 0.01
    stream: bool = False
    sections: dict = field(default_factory=dict)  # spec sections that replace those derived from the fields above
    headline: bool = False  # also time the emitted module, and the compiled peer on micro-batches

    def build_spec(self):
        edges = {edge: {"delay": self.skip_delay} for edge in ("stem->b1l2", "stem->pool1", "pool1->pool2")}
        backbone = {"family": self.family, "growth": self.growth, "blocks": 2, "layers_per_block": self.layers}
        return {
            "input": {"size": SENSOR_SIZES[self.data], "dt_ms": 1, "steps": self.steps},
            "neuron": {"learn": list(self.learn), "tau_syn_ms": self.tau_syn_ms, "surrogate": self.surrogate},
            "backbone": backbone | ({"edges": edges} if self.skip_delay > 1 else {}),
            "task": {"kind": "detect" if self.data == "davis" else "classify", "classes": 10},
        } | self.sections

    def load_recordings(self, data_directory):
        if self.data == "row":
            return [flatten_to_row(events) for events in replace(self, data="nmnist").load_recordings(data_directory)]
        if self.data == "vga":
            return [hybridc.read_events(data_directory / "formats" / "evt2.raw")] * self.batch
        if self.data == "davis":
            return [hybridc.read_events(data_directory / "formats" / "rpg_events.txt")] * self.batch
        if self.data == "dvs128":
            return [hybridc.read_events(data_directory / "formats" / "dvs128.aedat4")] * self.batch
        pattern, length_ms = ("Train/*/*.bin", 300) if self.data == "nmnist" else ("n-cars_train/*/*.dat", 100)
        paths, files_per_sample = sorted((data_directory / self.data).glob(pattern)), -(-self.steps // length_ms)
        file_indices = (
            np.linspace(0, len(paths) - 1, self.batch * files_per_sample)
            .astype(int)
            .reshape(self.batch, files_per_sample)
        )
        return [
            concatenate_recordings([hybridc.read_events(paths[index]) for index in row], length_ms)
            for row in file_indices
        ]

    def build_model_and_input(self, data_directory):
        """Return a model that is calibrated to `self.rate`, and its input as an event batch."""
        torch.manual_seed(0)
        model = hybridc.compile(self.build_spec())
        events = hybridc.EventBatch.from_events(self.load_recordings(data_directory), model.spec)
        model.backbone.calibrate(events, self.rate)
        return model, events


def flatten_to_row(events):
    events = events[(events["x"] >= 3) & (events["x"] < 31) & (events["y"] >= 4) & (events["y"] < 29)].copy()
    events["x"], events["y"] = (events["y"] - 4) * 28 + events["x"] - 3, 0
    return events


def make_gesture_sections():
    """Return SpikingJelly's DVS128 Gesture network: five blocks of conv, norm, LIF and max pool; two linear layers."""
    layers = {}
    for block in range(5):
        layers[f"conv{block}"] = {"channels": 128, "norm": True, "delay": 0}
        layers[f"pool{block}"] = {"op": "max_pool", "delay": 0}
    layers |= {
        f"linear{index}": {"op": "linear", "channels": size, "delay": 0} for index, size in enumerate((512, 110))
    }
    return {"input": {"size": 128, "dt_ms": 300, "steps": 16}, "backbone": {"layers": layers}, "head": {"stacks": []}}


def make_recurrent_sections(delay=None):
    backbone = {"family": "mlp", "growth": 128, "blocks": 1, "layers_per_block": 2, "recurrent": True}
    edges = {"edges": {"*->*": {"delay": delay}}} if delay else {}
    input_section = {"size": SENSOR_SIZES["row"], "channels": 1, "dt_ms": 3, "steps": 100}
    return {"input": input_section, "neuron": {}, "backbone": backbone | edges, "head": {"stacks": []}}


def concatenate_recordings(recordings, length_ms):
    """Concatenate the first `length_ms` of each recording in time."""
    segments = [events[events["t"] < 1000 * length_ms].copy() for events in recordings]
    for index, segment in enumerate(segments):
        segment["t"] += 1000 * length_ms * index
    return np.concatenate(segments)


HALF_WIDTH_TRIANGLE = {"kind": "triangle", "width": 0.5}
# Nonlinear between spikes, so that the engine uses its general code path.
QUADRATIC_NEURON = {
    "state": ["v", "u"],
    "parameters": {"beta": {"tau_ms": 20}, "rho": {"tau_ms": 50}, "bend": {"value": 0.02}, "threshold": 1.0},
    "step": "v = v + input - u\nspike = fire(v - threshold)\nu = rho * u + 0.01 * (tanh(v) + spike)\n"
    "v = (beta * v + bend * v * abs(v) / (1 + v * v)) * (1 - spike)",
}
CASES = {
    "default": Case(sections={"neuron": {}}),
    "alif": Case(sections={"neuron": {"model": "alif"}}),
    "equations": Case(sections={"neuron": {"model": QUADRATIC_NEURON, "learn": ["beta", "bend", "threshold"]}}),
    "gesture": Case(data="dvs128", steps=16, batch=1, rate=0.05, sections=make_gesture_sections() | {"neuron": {}}),
    "recurrent": Case(data="row", steps=100, rate=0.03, sections=make_recurrent_sections()),
    "delays": Case(data="row", steps=100, rate=0.03, sections=make_recurrent_sections({"learn": "channel", "max": 16})),
    "fixed": Case(headline=True),
    "learned": Case(learn=ALL_NEURON_PARAMETERS, headline=True),
    "half": Case(surrogate=HALF_WIDTH_TRIANGLE),
    "half-learned": Case(surrogate=HALF_WIDTH_TRIANGLE, learn=ALL_NEURON_PARAMETERS),
    "unbounded": Case(surrogate={"kind": "fast_sigmoid"}),
    "single": Case(batch=1, stream=True),
    "g5-sigmoid": Case(growth=5, steps=45, surrogate={"kind": "sigmoid"}, rate=0.03),
    "g16-delays": Case(growth=16, steps=75, skip_delay=16, surrogate={"kind": "taylor"}),
    "sep-g8-current": Case(
        "densesep", steps=45, tau_syn_ms=5, learn=ALL_NEURON_PARAMETERS, surrogate={"kind": "linear"}
    ),
    "sep-g24": Case("densesep", 24, batch=1, rate=0.002),
    "vgg-g24": Case("vgg", 24, steps=45, surrogate={"kind": "relu"}),
    "vgg-g16-busy": Case("vgg", 16, steps=45, rate=0.1),
    "long": Case(steps=1500, batch=1, tau_syn_ms=5),
    "ncars": Case("vgg", 5, data="ncars", steps=45, rate=0.005),
    "ncars-single": Case(growth=16, data="ncars", steps=100, batch=1, learn=ALL_NEURON_PARAMETERS),
    "vga": Case(data="vga", steps=45, batch=1, rate=0.002),
    "detector": Case("vgg", 16, data="davis", steps=45, batch=2, learn=ALL_NEURON_PARAMETERS, rate=0.002),
}
GPU_CASES = {
    "smallest": Case(),
    "largest": Case(growth=16, layers=3),
    "detector": Case(growth=16, layers=3, data="davis", steps=45, batch=8, rate=0.002),
}
