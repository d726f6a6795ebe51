"""Generation of an initial spec whose network trains in minutes, and whose window covers the dataset's samples."""

import copy
import json
import math
from collections.abc import Mapping
from string import Template

import numpy as np

from hybridc.data.events import Size
from hybridc.data.inspection.statistics import DatasetStatistics
from hybridc.data.labelling import Labeller
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.data.parsing.timestamps import compute_time_origins
from hybridc.errors import HybridcError
from hybridc.scaffold.time_resolution import align_steps, detect_time_resolution_ms
from hybridc.spec.data import DataSpec
from hybridc.spec.parsing.document import Document
from hybridc.spec.parsing.yaml_text import YamlValue, dump_yaml, parse_yaml

MIN_INPUT_SIDE = 8
MAX_CROP_SIDE = 40
MIN_STEPS = 5
MAX_STEPS = 20
TARGET_DT_MS = 30
"""The cost is proportional to the step count, and shorter steps do not improve the accuracy on N-MNIST."""
MAX_WINDOW_MS = 10_000
SAMPLE_BUDGET = 25_000
"""The target for the number of epochs times the number of training samples."""

# Small sensors encode more information in timing and are cheap per step, so they get up to SMALL_INPUT_MAX_STEPS steps
# within a budget of pixels times steps.
SMALL_INPUT_BUDGET = 8000
SMALL_INPUT_MAX_STEPS = 50

# For windows that end at the timestamps of their labels.
TIMED_STEPS = 4
MIN_TIMED_WINDOW_MS = 1
MAX_TIMED_WINDOW_MS = 600
MAX_LABEL_INTERVAL_MS = 100

# For one-dimensional data, such as audio or touch. Wider inputs are downscaled to MAX_WIDTH_1D.
MAX_WIDTH_1D = 1024
STEPS_1D = 50
INTERVAL_COUNT_1D = 5
# Adjacent channels need not be correlated and the information is temporal, so the network convolves over time only.
NETWORK_1D = Template("""\
backbone: {family: mlp, growth: 256, blocks: 1}
outputs: {count: $interval_count}
head:
  stacks:
    - layers:
        norm: {op: norm}
        dropout: {op: dropout, rate: 0.3}
        time: {op: temporal_conv, channels: 128, kernel: $interval_count}
        time_norm: {op: norm}
        relu: {op: relu}""")
NETWORK_2D = 'backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 2, edges: {"*->*": {delay: 0}}}'


def format_spec(
    statistics: DatasetStatistics,
    labeller: Labeller,
    name: str,
    data_path: str,
    reader_options: ReaderOptions,
    overrides: Mapping[str, YamlValue],
) -> str:
    """Return an initial spec as YAML.

    The spec is generated for classification and then adapted to the task. Its inline comments are preserved only if
    that changes no value.

    Args:
        statistics: The statistics of the dataset.
        labeller: Provides the catalog and the task-specific fields.
        name: The spec's `name`.
        data_path: The spec's `data.path`.
        reader_options: The options for decoding the recordings, which are written to the `data` section.
        overrides: Further values by dotted path. Those in `data` take precedence over the task-specific fields.
    """
    if "train" not in statistics.entries_by_split:
        raise HybridcError("the data has no training recordings. Add a train directory, or use no split directories.")
    # Positions in labels refer to a single sensor size, regardless of the extent of each recording's events.
    sensor = reader_options.sensor or (
        None if statistics.has_class_labels else tuple(statistics.sizes.max(axis=0).tolist())
    )
    size, fit_lines = _choose_input_size(statistics, sensor, labeller.max_scaffold_side)
    data_lines = [f"path: {_quote_string(data_path)}", *fit_lines]
    text = _format_classification_spec(statistics, labeller, name, size, data_lines, reader_options)
    base_fields = parse_yaml(text)[0]
    document = Document.from_mapping(copy.deepcopy(base_fields))
    if not statistics.has_class_labels:
        document.data["task"] = {}
        del document.data["train"]["label_smoothing"]
    document.apply_overrides({**overrides, **labeller.get_scaffold_fields(size)})
    document.apply_overrides({path: value for path, value in overrides.items() if path.startswith("data.")})
    return text if document.data == base_fields else text.partition("\n")[0] + "\n" + dump_yaml(document.data)


def _format_classification_spec(
    statistics: DatasetStatistics,
    labeller: Labeller,
    name: str,
    size: Size,
    data_lines: list[str],
    reader_options: ReaderOptions,
) -> str:
    """Return a classification spec as YAML. `data_lines` are the first lines of its `data` section."""
    onsets_us = statistics.first_us - compute_time_origins(statistics.first_us, DataSpec(), 0)
    duration_ms = _estimate_duration_ms(statistics, onsets_us, labeller.count_stable_samples())
    window_ms = min(duration_ms, MAX_WINDOW_MS)
    resolution_ms = detect_time_resolution_ms(labeller.catalog, reader_options.raster)
    if not reader_options.raster and not statistics.is_timed and not statistics.durations_us.any():
        resolution_ms = math.ceil(window_ms)  # each recording is a single frame
    steps, dt_ms = _choose_steps(window_ms, size, resolution_ms, is_timed=statistics.is_timed)
    is_1d = size[0] == 1
    network = NETWORK_1D.substitute(interval_count=min(steps, INTERVAL_COUNT_1D)) if is_1d else NETWORK_2D
    sample_count = sum(entry.sample_count for entry in statistics.entries_by_split["train"])
    epochs = min(100, max(10, round(SAMPLE_BUDGET / max(sample_count, 1))))

    data_lines = list(data_lines)
    if statistics.first_us.any() and not onsets_us.any() and not len(statistics.sample_durations_us):
        data_lines.append("time_origin: first_event  # the timestamps do not start at zero")
    data_lines += _format_reader_options(reader_options)
    data_lines += _format_augmentation(size, exceeds_window=duration_ms > window_ms)
    data_section = "\n".join(f"  {line}" for line in data_lines)
    has_single_polarity = statistics.on_event_counts.sum() in (0, statistics.event_counts.sum())
    channels = ", channels: 1" if is_1d and has_single_polarity else ""
    window_note = (
        "Each window ends at a label timestamp"
        if statistics.is_timed
        else f"90% of the samples end within {duration_ms:.0f} ms"
    )
    return f"""\
# Generated from {len(statistics.event_counts)} recordings. {window_note}.
version: 3
name: {_quote_string(name)}
input: {{size: [{size[0]}, {size[1]}]{channels}, dt_ms: {dt_ms:.12g}, steps: {steps}}}  # size is [height, width]
neuron: {{tau_mem_ms: {max(20, 2 * dt_ms):g}, learn: [threshold, tau_mem]}}
{network}
task: {{kind: classify, classes: {len(statistics.class_names)}}}
data:
  dataset: folder
{data_section}
train: {{epochs: {epochs}, label_smoothing: 0.1{", initial_rate: 0.1" if is_1d else ""}}}
"""


def _estimate_duration_ms(statistics: DatasetStatistics, onsets_us: np.ndarray, stable_sample_count: int) -> float:
    """Return the duration that the window should cover.

    It is the 90th percentile of the sample durations or, for timed labels, the time over which the labels are stable.
    `onsets_us` is the time from each recording's start to its first event, of shape (recordings,).
    """
    sample_durations_us = statistics.sample_durations_us
    if not statistics.is_timed:
        durations_us = sample_durations_us if len(sample_durations_us) else onsets_us + statistics.durations_us + 1
        return float(np.quantile(durations_us, 0.9)) / 1000
    interval_ms = float(np.median(sample_durations_us)) / 1000
    if len(sample_durations_us) == len(statistics.event_counts):  # each recording is a single window
        return max(interval_ms, MIN_TIMED_WINDOW_MS)
    stable_duration_ms = stable_sample_count * min(interval_ms, MAX_LABEL_INTERVAL_MS)
    return max(min(stable_duration_ms, MAX_TIMED_WINDOW_MS), MIN_TIMED_WINDOW_MS)


def _choose_steps(window_ms: float, size: Size, resolution_ms: float, *, is_timed: bool) -> tuple[int, float]:
    """Return `input.steps` and `input.dt_ms`, which cover `window_ms` in multiples of `resolution_ms`."""
    if is_timed:
        steps = TIMED_STEPS
    elif size[0] == 1:
        steps = STEPS_1D
    else:
        steps = min(max(round(window_ms / TARGET_DT_MS), MIN_STEPS), MAX_STEPS)
        steps = max(steps, min(SMALL_INPUT_BUDGET // (size[0] * size[1]), SMALL_INPUT_MAX_STEPS))
    dt_ms = _round_up(window_ms / steps)
    if round(dt_ms / resolution_ms, 9).is_integer():
        return steps, dt_ms
    return align_steps(window_ms, steps, resolution_ms)


def _choose_input_size(statistics: DatasetStatistics, sensor: Size | None, max_side: int) -> tuple[Size, list[str]]:
    """Return `input.size`, and the YAML lines of the `data` fields that map the recordings to it."""
    sizes = statistics.sizes
    height, width = sensor or sizes.max(axis=0).tolist()
    sensor_line = f"sensor: [{height}, {width}]"
    pad_lines = ["fit: pad", sensor_line] if sensor else ["fit: pad"]
    is_size_known = sensor or statistics.has_declared_size.all()
    if height == 1 and statistics.has_class_labels:
        return (1, min(width, MAX_WIDTH_1D)), pad_lines if width <= MAX_WIDTH_1D else ["fit: stretch", sensor_line]
    if max(height, width) <= max_side:
        return (max(height, MIN_INPUT_SIDE), max(width, MIN_INPUT_SIDE)), pad_lines
    is_cropped = not is_size_known and np.median(sizes.prod(axis=1)) < height * width / 2
    downscale_factor = max(height, width) / (MAX_CROP_SIDE if is_cropped else max_side)
    size = max(round(height / downscale_factor), MIN_INPUT_SIDE), max(round(width / downscale_factor), MIN_INPUT_SIDE)
    if is_cropped:
        return size, ["fit: stretch  # the recordings appear to be crops of varying size; if not, set `sensor`"]
    if not sensor and is_size_known and (sizes != sizes[0]).any():
        return size, ["fit: stretch  # each recording is scaled from the sensor size in its header"]
    return size, ["fit: stretch", sensor_line + ("" if is_size_known else "  # the extent of all events")]


def _format_reader_options(options: ReaderOptions) -> list[str]:
    lines = [f"{key}: {value}" for key in ("time_unit", "columns") if (value := getattr(options, key))]
    if options.camera:
        lines.append(f"camera: {_quote_string(options.camera)}")
    if options.raster:
        lines.append(f"raster: {{axes: {options.raster.axes}, dt_ms: {options.raster.dt_ms}}}")
    return lines


def _format_augmentation(size: Size, *, exceeds_window: bool) -> list[str]:
    is_1d = size[0] == 1
    lines = ["drop: 0.2"] if is_1d else [f"shift: {max(1, min(size) // 16)}", "drop: 0.4"]
    if min(size) >= 16:
        lines.append("zoom: 0.15")
    if exceeds_window:
        lines.append("random_window: true  # the recordings are longer than the window")
    if not is_1d:
        lines.append("join: 0.5  # train on windows with arbitrary offsets, as they occur in `hybridc run`")
    return ["augment:", *(f"  {line}" for line in lines)]


def _round_up(value: float) -> float:
    """Round up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(round(value / unit, 6)) * unit


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
