"""Text summaries of a sweep's results, which the terminal output and the HTML report share."""

from collections import Counter
from collections.abc import Sequence

from hybridc.display.numbers import format_metric
from hybridc.sweeping.results.confidence import Estimate
from hybridc.sweeping.results.directory import Results
from hybridc.sweeping.results.trials import Trial

MAX_LISTED_TIES = 8


def format_estimate(metric: str, estimate: Estimate | None) -> str:
    """Format a value and its confidence interval, as in `73.00 % (62.40 to 81.50)`.

    Args:
        metric: Selects the number format.
        estimate: The value to format. None gives an empty string.
    """
    if estimate is None or estimate.low is None:
        return format_metric(metric, estimate and estimate.value)
    low, high = (format_metric(metric, bound).removesuffix(" %") for bound in (estimate.low, estimate.high))
    return f"{format_metric(metric, estimate.value)} ({low} to {high})"


def format_tied_trials(results: Results, trial: Trial) -> str:
    """List the numbers of the trials in `results` whose score does not differ significantly from that of `trial`."""
    numbers = sorted(tied_trial.number or 0 for tied_trial in results.find_tied_trials(trial))
    suffix = f" and {len(numbers) - MAX_LISTED_TIES} more" if len(numbers) > MAX_LISTED_TIES else ""
    return ", ".join(map(str, numbers[:MAX_LISTED_TIES])) + suffix


def get_stage_name(results: Results, stage: int) -> str:
    """Return the display name of the index `stage` in `results`. The only search stage of a sweep has an empty name."""
    if stage > results.sweep.full_stage:
        return "finalist"
    return f"stage {stage + 1}" if results.sweep.full_stage else ""


def describe_measurement(results: Results, trials: Sequence[Trial]) -> str:
    """Describe the seeds, the sample counts and the confidence intervals behind a table of trials.

    Args:
        results: The results that contain the trials.
        trials: One or more trials of the same stage.
    """
    sample_counts = _format_count_range([trial.sample_count for trial in trials])
    seed_count = results.sweep.get_seed_count(trials[0].stage)
    text = f"Mean of {seed_count} seeds" if seed_count > 1 else "One seed"
    text += f" on {sample_counts} validation samples"
    scores = [results.read_test_score(trial) for trial in trials if trial in results.tested_trials]
    for split in sorted({score.split for score in scores if score.estimate}):
        counts = [score.estimate.sample_count for score in scores if score.estimate and score.split == split]
        text += f" and {_format_count_range(counts)} {split} samples"
    error_sources = "sampling error and variance over seeds" if seed_count > 1 else "sampling error only"
    note_lists = [*map(results.read_validation_notes, trials), *(score.notes for score in scores)]
    notes = dict.fromkeys(note for note_list in note_lists for note in note_list)
    return " ".join([f"{text}, with 95 % confidence intervals for {error_sources}.", *notes])


def _format_count_range(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def get_test_estimate(results: Results, trial: Trial, split: str) -> Estimate | None:
    """Return a trial's test score, or None if it has none under the name `split`.

    Args:
        results: The results that contain the trial.
        trial: Identifies the candidate.
        split: `test` or `unverified`.
    """
    score = results.read_test_score(trial)
    return score.estimate if score.split == split else None


def list_other_grid_points(results: Results) -> list[Trial]:
    """Return the trials in `results` that have a test score but are not finalists."""
    finalists = results.finalists
    return [
        trial for trial in results.tested_trials if trial not in finalists and results.read_test_score(trial).estimate
    ]


def format_trial_counts(results: Results) -> str:
    """Summarize the number of trials in `results` by state and by stage."""
    state_counts = sorted(Counter(trial.state for trial in results.trials).items())
    text = f"{len(results.trials)} trials" + "".join(f", {count} {state}" for state, count in state_counts)
    for stage in results.sweep.stages[1:]:
        if count := len(results.stages[stage]):
            text += f"; {count} reached {get_stage_name(results, stage).replace('finalist', 'the finalist stage')}"
    if results.rejected:
        text += f"; {len(results.rejected)} candidates rejected before training"
    return f"{text}." + (f" The search ended early: {results.stop_reason}." if results.stop_reason else "")
