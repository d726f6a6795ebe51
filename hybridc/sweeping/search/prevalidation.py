"""Validation of candidates with the compiler, before they are trained."""

import dataclasses
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from hybridc.errors import Diagnostic, InputError
from hybridc.graph import Graph, analyze_graph, build_graph, load_spec
from hybridc.graph.overrides import check_override_effect
from hybridc.spec import Spec, dump_spec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.sweeping.config.candidate import CandidateBuilder, SuggestFunction
from hybridc.sweeping.config.load import Sweep, relocate_diagnostic
from hybridc.sweeping.config.space import Choice, Point, Range
from hybridc.sweeping.results.pareto import find_violations
from hybridc.sweeping.results.trials import INVALID_SPEC_PREFIX, Trial

# Constraint violations that are reported to the sampler. Each violated metric bound contributes a value in [0, 1].
INVALID_SPEC_VIOLATION = 10.0
DUPLICATE_VIOLATION = 1.0

SPACE_CHECK_SAMPLE_COUNT = 200


class CandidateValidator:
    """Rejects candidates that are invalid, violate a static constraint, or duplicate an accepted candidate.

    Args:
        sweep: The sweep whose space is sampled.
    """

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        # The graph and the trial number of each accepted candidate, by serialized training configuration.
        self._accepted_candidates: dict[str, list[tuple[Graph, int]]] = defaultdict(list)

    def register_trial(self, trial: Trial) -> None:
        """Register a `trial` from the journal, so that its duplicates are rejected."""
        candidate = self.sweep.build_candidate(trial.point)
        entry = (_build_unnamed_graph(candidate), trial.number or 0)
        self._accepted_candidates[_serialize_train_config(candidate)].append(entry)

    def sample_candidate(self, suggest_value: SuggestFunction, number: int) -> tuple[Trial, float]:
        """Sample a candidate and validate it.

        Args:
            suggest_value: Provides the value of each dimension.
            number: The trial number to assign if the candidate is accepted.

        Returns:
            A queued or rejected trial, and its constraint violation.
        """
        builder = CandidateBuilder(suggest_value)
        trial = Trial(builder.values, builder.point, state="rejected")
        try:
            candidate = builder.build_spec(self.sweep.base, self.sweep.space)
            stage_specs = [self.sweep.build_stage_spec(candidate, stage) for stage in self.sweep.stages]
        except InputError as error:
            trial.cause = f"{INVALID_SPEC_PREFIX}: {error.diagnostics[0].cause.replace(' (overridden)', '')}"
            return trial, INVALID_SPEC_VIOLATION
        graph, peers = _build_unnamed_graph(candidate), self._accepted_candidates[_serialize_train_config(candidate)]
        trial.metrics = analyze_graph(graph).metrics
        if graph.head.module:  # the graph does not contain the parameters of a head written in PyTorch
            from hybridc.model import Model

            trial.metrics["parameters"] = sum(tensor.numel() for tensor in Model(candidate, "torch").parameters())
        if duplicate_numbers := [peer_number for peer_graph, peer_number in peers if peer_graph == graph]:
            trial.cause = f"duplicate of trial {duplicate_numbers[0]}"
            return trial, DUPLICATE_VIOLATION
        if violations := find_violations(trial.metrics, self.sweep.config.constraints):
            trial.cause = "; ".join(violations)
            return trial, sum(violations.values())
        peers.append((graph, number))
        return create_queued_trial(trial, stage_specs[0], number, trial.metrics), 0.0

    def validate_space(self) -> None:
        """Check the space on a sample of random candidates.

        Raises:
            InputError: If an entry, such as a misspelled path, causes an error in every candidate, or if an override
                has no effect on any candidate.
        """
        document, common_errors = self.sweep.document, None
        for diagnostics, _ in self._iterate_random_candidates():
            errors = {diagnostic.cause.partition(":")[0]: diagnostic for diagnostic in diagnostics}
            if common_errors is None:
                common_errors = errors
            else:
                common_errors = {path: error for path, error in common_errors.items() if path in errors}
            if not common_errors:
                break
        if common_errors:
            raise InputError(*(relocate_diagnostic(error, document, ("space",)) for error in common_errors.values()))
        if spec_paths := [str(path[1]) for path in document.overridden_paths if path[0] == "set" and path[1:]]:
            try:
                original_spec = load_spec(self.sweep.config.spec)
            except InputError:
                return  # the spec file is valid only with the `set` section applied
            for spec_path in sorted(spec_paths):
                candidates = (spec for _, spec in self._iterate_random_candidates() if spec)
                check_override_effect(original_spec, candidates, spec_path)

    def _iterate_random_candidates(self) -> Iterator[tuple[list[Diagnostic], Spec | None]]:
        """Yield the diagnostics and the spec of each random candidate. The spec is None if it is invalid."""
        rng = random.Random(0)

        def suggest_value(name: str, dimension: Range | Choice) -> YamlValue:
            if isinstance(dimension, Range) and not dimension.step:
                return rng.uniform(dimension.low, dimension.high)
            return dimension.get_value(rng.randrange(int(dimension.size)))

        for _ in range(SPACE_CHECK_SAMPLE_COUNT):
            builder = CandidateBuilder(suggest_value)
            try:
                yield builder.diagnostics, builder.build_spec(self.sweep.base, self.sweep.space)
            except InputError as error:
                yield [*builder.diagnostics, *error.diagnostics], None

    def iterate_points(self) -> Iterator[Point]:
        """Yield every point of a finite space, in lexicographic order.

        `indices` is a mixed-radix counter. Its radices, `sizes`, are recomputed for each point, because the later
        dimensions depend on the values of the earlier ones.
        """
        indices: list[int] = []
        sizes: list[float] = []

        def suggest_value(name: str, dimension: Range | Choice) -> YamlValue:
            if len(sizes) == len(indices):
                indices.append(0)
            sizes.append(dimension.size)
            return dimension.get_value(indices[len(sizes) - 1])

        while True:
            builder = CandidateBuilder(suggest_value)
            with suppress(InputError):
                builder.build_spec(self.sweep.base, self.sweep.space)
            yield builder.point
            while indices and indices[-1] + 1 == sizes[len(indices) - 1]:
                indices.pop()
            if not indices:
                return
            indices[-1] += 1
            sizes.clear()


def create_queued_trial(candidate: Trial, spec: Spec, number: int | None, static_metrics: dict[str, float]) -> Trial:
    """Return a new trial in the queued state.

    Args:
        candidate: Provides the sampled values.
        spec: The spec to train.
        number: The trial number.
        static_metrics: The metrics that the compiler computed.
    """
    return Trial(
        candidate.values,
        candidate.point,
        number=number,
        spec=dump_spec(spec),
        epochs_per_seed=1 if spec.convert else spec.train.epochs,
        metrics=static_metrics,
    )


def _serialize_train_config(spec: Spec) -> str:
    return spec.model_dump_json(include={"data", "train", "convert"})


def _build_unnamed_graph(spec: Spec) -> Graph:
    """Return a graph that is equal for specs that differ only in unused fields, such as a disabled edge's delay."""
    return dataclasses.replace(build_graph(spec), name="")
