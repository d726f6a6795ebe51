"""Computes the output intervals, and checks the fields that depend on their number or order."""

from hybridc.spec.fields import MAX_INTERVALS
from hybridc.spec.layers import HeadSpec
from hybridc.spec.model import InputSpec, OutputsSpec, convert_ms_to_steps
from hybridc.spec.parsing.document import Document
from hybridc.spec.parsing.yaml_text import FieldPath
from hybridc.spec.train import TrainSpec

Intervals = tuple[tuple[int, int], ...]
"""Half-open [start, stop) ranges of steps."""


def compute_intervals(
    input_spec: InputSpec, outputs: OutputsSpec, shortest_delay: int, document: Document, *, last_step_only: bool
) -> Intervals:
    """Return the output intervals in the order of the spec, and report invalid ones.

    Args:
        input_spec: The `input` section, which defines the steps of a sample.
        outputs: The `outputs` section.
        shortest_delay: The first step at which input reaches the backbone's output.
        document: The source of the spec, which receives the diagnostics.
        last_step_only: Whether to reduce each interval to its last step. The `ffann` family runs only at that step,
            at which it reads all frames of the interval.
    """
    steps, dt_ms, count = input_spec.steps, input_spec.dt_ms, outputs.count
    intervals: list[tuple[FieldPath, int, int]] = []
    if outputs.per_frame:
        field_path: FieldPath = ("outputs", "per_frame")
        if steps - shortest_delay > MAX_INTERVALS:
            cause = f"produces {steps - shortest_delay} outputs, which exceeds the limit of {MAX_INTERVALS}"
            document.report_error(field_path, cause, "Use fewer steps.")
            return ()
        intervals = [(field_path, step, step + 1) for step in range(min(shortest_delay, steps - 1), steps)]
    elif outputs.intervals_ms is None:
        length_path = ("input", "duration_ms" if input_spec.duration_ms else "steps")
        field_path = ("outputs", "count") if count > 1 else length_path
        if count > steps:
            cause = f"{count} intervals do not fit into {steps} steps"
            document.report_error(field_path, cause, f"Use at most {steps} intervals.")
            return ()
        intervals = [(field_path, index * steps // count, (index + 1) * steps // count) for index in range(count)]
    for index, bounds_ms in enumerate(outputs.intervals_ms or ()):
        field_path = ("outputs", "intervals_ms", index)
        try:
            start, stop = (convert_ms_to_steps(time_ms, dt_ms) for time_ms in bounds_ms)
        except ValueError as error:
            document.report_error(field_path, *str(error).split("\n"))
            continue
        if start >= stop:
            cause = f"the interval {_format_interval(start, stop, dt_ms)} is empty"
            document.report_error(field_path, cause, "Write [start, stop] with start < stop.")
        elif stop > steps:
            cause = f"the interval {_format_interval(start, stop, dt_ms)} ends after the sample's {steps * dt_ms:g} ms"
            document.report_error(field_path, cause, "Reduce its stop time.")
        else:
            intervals.append((field_path, start, stop))
    # Iterate in reverse, so that only the first unreachable interval of each field is reported.
    unreachable_intervals = {path: (start, stop) for path, start, stop in reversed(intervals) if stop <= shortest_delay}
    for field_path, (start, stop) in unreachable_intervals.items():
        cause = f"the interval {_format_interval(start, stop, dt_ms)} ends before any input can reach the output"
        remedy = f"End it at {(shortest_delay + 1) * dt_ms:g} ms or later, or shorten the delays."
        document.report_error(field_path, cause, remedy)
    return tuple((stop - 1 if last_step_only else start, stop) for _, start, stop in intervals)


def _format_interval(start: int, stop: int, dt_ms: float) -> str:
    return f"[{start * dt_ms:g}, {stop * dt_ms:g}) ms"


def check_windows(head: HeadSpec, intervals: Intervals, document: Document, *, is_temporal: bool) -> None:
    """Report a window on the first stack, and unsorted intervals if the head depends on their order.

    Args:
        head: The `head` section.
        intervals: The result of `compute_intervals`.
        document: The source of the spec, which receives the diagnostics.
        is_temporal: Whether the head has a temporal op.
    """
    stops = [stop for _, stop in intervals]
    is_sorted = stops == sorted(stops)
    if is_temporal and not is_sorted:
        cause = "the head has a temporal op, but the intervals are not listed in order"
        document.report_error(("outputs", "intervals_ms"), cause, "Sort them by their stop times.")
    for index, stack in enumerate(head.stacks):
        field_path = ("head", "stacks", index, "window")
        if index == 0 and stack.window not in (None, 1):
            cause = f"is {stack.window}, but the first stack processes each interval separately"
            document.report_error(field_path, cause, "Move `window` to a later stack.")
        elif index > 0 and stack.window and not is_sorted:
            cause = "a window sums the most recent intervals, but they are not listed in order"
            document.report_error(field_path, cause, "Sort outputs.intervals_ms by their stop times.")


def check_output_weights(train_config: TrainSpec, intervals: Intervals, document: Document) -> None:
    """Report a list of `train.output_weights` that has the wrong length or is all zero.

    Args:
        train_config: The `train` section.
        intervals: The result of `compute_intervals`. If it is empty because of errors, nothing is checked.
        document: The source of the spec, which receives the diagnostics.
    """
    weights = train_config.output_weights
    if intervals and isinstance(weights, tuple) and (len(weights) != len(intervals) or not any(weights)):
        cause = f"has {len(weights)} weights for {len(intervals)} outputs"
        remedy = "List one weight per output, at least one of them positive; or write uniform or rising."
        document.report_error(("train", "output_weights"), cause, remedy)
