"""Generation of an initial sweep for a spec that `hybridc init` has generated."""

import json

from hybridc.scaffold.time_resolution import MICROSECOND_MS, align_steps
from hybridc.spec import Spec
from hybridc.spec.layers import BackboneSpec, HeadSpec
from hybridc.spec.model import InputSpec

FIRST_STAGE_FRACTION = 1 / 8
"""The training budget of the first stage, as a fraction of the spec's."""
MIN_STEPS = 3
# The validation split of a small dataset is enlarged, since sampling noise would otherwise dominate the trial ranking.
TARGET_VALIDATION_SAMPLES = 200
MAX_VALIDATION_FRACTION = 0.3


def generate_sweep(spec: Spec, spec_path: str, train_sample_count: int, resolution_ms: float = MICROSECOND_MS) -> str:
    """Return a sweep over the task's metric and the operation count, as YAML.

    Args:
        spec: The base spec.
        spec_path: The path of the spec file, relative to the sweep file.
        train_sample_count: The number of samples in the dataset's training part, before any split is held out.
        resolution_ms: Every `input.dt_ms` in the search space is a multiple of this.
    """
    epochs = FIRST_STAGE_FRACTION * spec.train.epochs
    stage_overrides = f"train.epochs: {max(1, round(epochs))}"
    if epochs < 1:
        stage_overrides += f", data.limit: {max(spec.train.batch_size, round(epochs * train_sample_count))}"
    delay_case = 'one_step: {backbone.edges: {"*->*": {delay: 1}}}'
    if spec.backbone.family == "mlp":  # a fixed delay would only shift the input in time
        delay_case = 'learned: {backbone.edges: {"*->*": {delay: {learn: channel, max: 8}}}}'
    base_fraction = spec.data.split.validation
    sweep_fraction = min(round(TARGET_VALIDATION_SAMPLES / train_sample_count, 2), MAX_VALIDATION_FRACTION)
    set_line = finalist_overrides = ""
    if sweep_fraction > base_fraction:
        set_line = f"set: {{data.split.validation: {sweep_fraction}}}  # reduces the sampling error of trial scores\n"
        finalist_overrides = f", set: {{data.split.validation: {base_fraction}}}"
    step_dimension = _format_step_dimension(spec.input, spec.outputs.count, resolution_ms)
    return f"""\
# Score versus operation count. The sweep costs about 20 training runs of the spec; --dry-run estimates the time.
version: 3
spec: {json.dumps(spec_path, ensure_ascii=False)}
{set_line}space:
  neuron.model: {{choice: [lif, if, alif]}}
  delays:
    cases:
      none: {{backbone.edges: {{"*->*": {{delay: 0}}}}}}
      {delay_case}
{step_dimension}  {_format_width_dimensions(spec.backbone, spec.head)}
  train.initial_rate: {{low: 0.01, high: 0.1, log: true}}  # training regularizes the firing rates toward this value
  train.lr: {{low: 3e-3, high: 3e-2, log: true}}
objectives: {{{spec.task.metric}: {spec.task.scores[spec.task.metric]}, ops: min}}
search:
  trials: 32
  stages:
    - {{set: {{{stage_overrides}}}, keep: 0.25}}
  finalists: {{count: 3, seeds: 3{finalist_overrides}}}
"""


def _format_step_dimension(input_spec: InputSpec, interval_count: int, resolution_ms: float) -> str:
    """Return a dimension with about 0.5, 1 and 2 times `input.steps`, or "" if only the base value is feasible."""
    base_steps, duration_ms = input_spec.steps, input_spec.steps * input_spec.dt_ms
    max_step_counts = max(MIN_STEPS, base_steps // 2), 2 * base_steps
    candidates = (align_steps(duration_ms, max_steps, resolution_ms) for max_steps in max_step_counts)
    dt_by_steps = {steps: dt_ms for steps, dt_ms in candidates if steps >= interval_count}
    dt_by_steps[base_steps] = input_spec.dt_ms
    cases = [
        f"      {steps}: {{input.steps: {steps}, input.dt_ms: {dt_ms:.12g}}}\n"
        for steps, dt_ms in sorted(dt_by_steps.items())
    ]
    return "  steps:\n    cases:\n" + "".join(cases) if len(cases) > 1 else ""


def _format_width_dimensions(backbone: BackboneSpec, head: HeadSpec) -> str:
    """Return the dimensions that vary the network's channel counts."""
    if backbone.family == "mlp":
        # With an MLP backbone, the head accounts for most operations.
        head_dimensions = [
            f"head.stacks.{stack_index}.layers.{name}.channels: {{low: 16, high: {layer.channels}, log: true}}"
            for stack_index, stack in enumerate(head.stacks)
            for name, layer in (stack.layers or {}).items()
            if (layer.channels or 0) > 16
        ]
        return "\n  ".join(["backbone.growth: {low: 32, high: 256, step: 32}", *head_dimensions])
    if not backbone.layers:
        return "backbone.growth: {low: 2, high: 12, step: 2}"
    return f"backbone.layers.{list(backbone.layers)[-1]}.channels: {{choice: [4, 8, 16, 24]}}"
