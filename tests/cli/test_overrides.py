"""Every `--set` takes effect or is rejected. The fields are read from the schema, so new fields are covered."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import hybridc
from hybridc.cli.app import app
from hybridc.cli.options import load_spec_with_overrides
from hybridc.data import load_data, open_recording
from hybridc.errors import HybridcError, InputError
from hybridc.graph import build_graph, load_spec
from hybridc.graph.overrides import get_field_value
from hybridc.report.schema import build_json_schema
from hybridc.runs import stored
from hybridc.runs.overrides import apply_run_overrides, get_evaluation_fields, get_inference_fields
from hybridc.spec import Spec, parse_overrides
from hybridc.streaming import Playback
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.search.prevalidation import CandidateValidator
from hybridc.training import Trainer
from support.tiny_training import TINY_SPEC, make_samples, write_sweep, write_yaml

SCHEMA = build_json_schema(Spec)
EXAMPLES_BY_TYPE = {"boolean": [True, False], "integer": [2, 3], "number": [0.25, 2.0], "string": ["xytp"]}


def get_alternatives(schema):
    if "$ref" in schema:
        return get_alternatives(SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return [alternative for option in schema["anyOf"] for alternative in get_alternatives(option)]
    return [schema]


def generate_examples(schema):
    examples = []
    for option in get_alternatives(schema):
        json_type = option.get("type")
        if "enum" in option or "const" in option:
            examples += option.get("enum") or [option["const"]]
        elif json_type == "array":
            items = [generate_examples(item) for item in option.get("prefixItems") or [option.get("items", {})]]
            examples += [list(values) for values in zip(*items, strict=False)][:2]
        else:
            examples += EXAMPLES_BY_TYPE.get(json_type[0] if isinstance(json_type, list) else json_type, [])
    return examples


def collect_field_examples(schema=SCHEMA, prefix=""):
    """Return example values by dotted path. A list of sections is represented by index 0."""
    examples_by_path = {}
    for option in get_alternatives(schema):
        for name, field in option.get("properties", {}).items():
            examples_by_path.setdefault(prefix + name, []).extend(generate_examples(field))
            examples_by_path |= collect_field_examples(field, f"{prefix}{name}.")
        if isinstance(option.get("items"), dict) and prefix.count(".") < 3:
            examples_by_path |= collect_field_examples(option["items"], f"{prefix}0.")
    return {path: values for path, values in examples_by_path.items() if values}


EXCLUDED_FIELDS = ("version", "train.metrics.kind", "train.callbacks.kind")  # The last two expand to a one-item list.
FIELD_EXAMPLES = {path: values for path, values in collect_field_examples().items() if path not in EXCLUDED_FIELDS}
LENGTH_FIELDS = ("input.steps", "input.duration_ms")
# For each field, the fields that may change with it because they are derived from it or are equivalent to it.
DEPENDENT_FIELDS = {
    "input.steps": LENGTH_FIELDS,
    "input.duration_ms": (*LENGTH_FIELDS, "input.dt_ms"),
    "input.frames": (*LENGTH_FIELDS, "input.dt_ms"),
    "input.dt_ms": LENGTH_FIELDS,
    "outputs": ("outputs",),
    "neuron.model": ("neuron",),
    "neuron.surrogate": ("neuron.surrogate",),
    "backbone": ("input.steps",),  # A rollout's step count includes the backbone's delay.
    "backbone.family": ("backbone",),
    "task.kind": ("task",),
    "task.prior": ("task.prior",),
}


def format_assignment(path, value):
    return [f"{path}={json.dumps(value)}"]


def get_changed_paths(original_spec, new_spec):
    dumps = [spec.model_dump(mode="json", by_alias=True) for spec in (original_spec, new_spec)]
    return [path for path, _, _ in stored.iterate_differences(*dumps)]


def matches_override(actual, override):
    """Allow for normalization: a number may become a pair, a name a list or section, and a path absolute."""
    if isinstance(actual, dict):
        return override is True or any(matches_override(part, override) for part in actual.values())
    if isinstance(actual, list) and actual != override:
        return all(matches_override(part, override[0] if isinstance(override, list) else override) for part in actual)
    return actual == override or str(actual).endswith(str(override)) or (actual is None and override is False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["custom", "rollout", "detect/wall"])
def test_override_changes_only_target_field(root, name):
    spec_path = root / "specs" / f"{name}.yaml"
    original_spec, accepted_paths, mismatches = load_spec(spec_path), set(), []
    for path, values in FIELD_EXAMPLES.items():
        for value in values[:2]:
            try:
                new_spec = load_spec_with_overrides(spec_path, format_assignment(path, value))
            except InputError:
                continue
            accepted_paths.add(path)
            allowed_paths = [path, path.partition(".0.")[0]]
            for prefix, dependent_paths in DEPENDENT_FIELDS.items():
                if path.startswith(prefix):
                    allowed_paths += dependent_paths
            if get_field_value(original_spec, path.rpartition(".")[0]) is None:
                allowed_paths.append(path.rpartition(".")[0])
            unexpected_paths = [
                changed_path
                for changed_path in get_changed_paths(original_spec, new_spec)
                if not changed_path.startswith(tuple(allowed_paths))
            ]
            if unexpected_paths or not matches_override(get_field_value(new_spec, path), value):
                mismatches.append((path, value, get_field_value(new_spec, path), unexpected_paths))
    assert not mismatches
    assert len(accepted_paths) > len(FIELD_EXAMPLES) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shapes", "rollout", "custom", "detect/wall"])
def test_override_with_current_value_changes_nothing(root, name):
    spec_path = root / "specs" / f"{name}.yaml"
    original_spec, mismatches = load_spec(spec_path), []
    graph = build_graph(original_spec)
    for path in FIELD_EXAMPLES:
        value = (
            getattr(original_spec.input, path.removeprefix("input."))
            if path.startswith("input.")
            else get_field_value(original_spec, path)
        )
        if value is None:
            continue
        try:
            new_spec = load_spec(spec_path, {path: value})
        except InputError:
            continue
        if (build_graph(new_spec), new_spec.data, new_spec.train) != (graph, original_spec.data, original_spec.train):
            mismatches.append(path)
    assert not mismatches


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["neuron.model=relu", "neuron.tau_mem_ms=5"], "does not use it"),
        (["train.schedule.factor=0.5"], "train.schedule.kind is one_cycle"),
        (["train.penalties.target_spikes=50"], "homeostasis is 0"),
        (["train.lr=0.1", "train={epochs: 2}"], "would undo --set train.lr"),
        (["data.path=here"], "another option already sets it to there"),
    ],
)
def test_ineffective_override_is_rejected(tmp_path, assignments, message):
    with pytest.raises(InputError, match=message):
        load_spec_with_overrides(write_yaml(tmp_path / "tiny.yaml", TINY_SPEC), assignments, {"data.path": "there"})


def test_rollout_rejects_steps_override(root):
    with pytest.raises(InputError, match="is derived from frames"):
        load_spec(root / "specs" / "rollout.yaml", {"input.steps": 12})


def test_disabling_per_frame_keeps_output_count():
    assert load_spec(TINY_SPEC | {"outputs": {"count": 3}}, {"outputs.per_frame": False}).outputs.count == 3


@pytest.mark.parametrize(
    "assignment", ["neuron.model=plif", "backbone.family=resnet", "train.optimizer=adamp2", "data.fit=scale"]
)
def test_dissimilar_value_gets_no_suggestion(assignment):
    with pytest.raises(InputError) as exception_info:
        load_spec(TINY_SPEC, parse_overrides([assignment]))
    assert "Did you mean" not in str(exception_info.value)


def test_sweep_rejects_override_unused_by_all_candidates(tmp_path):
    def validate_sweep(space, overrides):
        CandidateValidator(load_sweep(write_sweep(tmp_path, space), overrides)).validate_space()

    validate_sweep({"neuron.model": ["relu", "lif"]}, {"neuron.surrogate.width": 0.3})
    with pytest.raises(InputError, match="would have no effect"):
        validate_sweep({"train.seed": [0, 1]}, {"train.schedule.factor": 0.5})


# These fields need more epochs, other data or hardware, a trained run or a plug-in. Each is tested separately.
FIELDS_WITHOUT_FIRST_EPOCH_EFFECT = (
    *("train.device", "train.backend", "train.keep", "train.patience", "train.budget", "train.backbone_from"),
    *("train.loss", "train.metrics", "train.callbacks", "data.augment.random_window", "train.rate_band"),
    "train.long_chain_defaults",  # affects only long chains
    "train.repeat_recalibration",  # affects only silent layers
    "train.floor_count_variance",  # affects only silent channels
    "train.freeze_statistics",  # affects only a frozen backbone with norms
    "train.class_weights",  # the classes are already balanced
)


@pytest.mark.slow
def test_each_train_field_changes_weights(tmp_path):
    sections = {"outputs": {"count": 2}, "train": {"epochs": 1, "batch_size": 8}}
    spec_path = write_yaml(tmp_path / "tiny.yaml", TINY_SPEC | sections)

    def train_weights(spec):
        trainer = Trainer(spec, load_data(spec))
        trainer.run_epoch()
        return trainer.serialize_selected_weights()

    original_spec, ignored_paths = load_spec(spec_path), []
    baseline_weights = train_weights(original_spec)
    for path, values in FIELD_EXAMPLES.items():
        if not path.startswith(("train.", "data.augment.")) or path.startswith(FIELDS_WITHOUT_FIRST_EPOCH_EFFECT):
            continue
        change_flags = []
        for value in values:
            try:
                spec = load_spec_with_overrides(spec_path, format_assignment(path, value))
                if spec != original_spec and not any(change_flags):
                    change_flags.append(train_weights(spec) != baseline_weights)
            except HybridcError:
                continue
        if change_flags and not any(change_flags):
            ignored_paths.append(path)
    assert not ignored_paths


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hybridc.train(TINY_SPEC, out=tmp_path_factory.mktemp("run"), overrides={"train.epochs": 1})


@pytest.mark.parametrize("get_allowed_fields", [get_inference_fields, get_evaluation_fields])
def test_trained_run_rejects_training_fields(run, get_allowed_fields):
    accepted_paths = set()
    for path, values in FIELD_EXAMPLES.items():
        for value in values[:2]:
            try:
                if apply_run_overrides(run.spec, {path: value}, get_allowed_fields(run.spec)) != run.spec:
                    accepted_paths.add(path)
            except InputError:
                continue
    training_fields = ("train.", "data.augment.", "data.limit", "head.", "input.dt_ms", "neuron.", "backbone.growth")
    assert "data.fit" in accepted_paths
    assert {path for path in accepted_paths if path.startswith(training_fields)} <= {"neuron.reset"}


@pytest.mark.parametrize(
    "assignment",
    [
        "input.steps=6",
        "input.size=14",
        "stream.reset=false",
        "neuron.reset=zero",
        "data.start_ms=8",
        "backbone.edges.stem->b1l1.delay=3",
    ],
)
def test_inference_override_changes_predictions(run, tmp_path, assignment):
    events = np.concatenate([events for events, _ in make_samples(2)])
    events["t"][len(make_samples(1)[0][0]) :] += 48_000
    np.save(tmp_path / "two.npy", events)

    def format_predictions(overrides):
        playback = Playback(hybridc.load(run, overrides=overrides), open_recording(tmp_path / "two.npy"))
        return repr([predictions for _, predictions in playback])

    assert format_predictions(parse_overrides([assignment])) != format_predictions({})


@pytest.mark.parametrize("assignment", ["neuron.threshold=5", "input.dt_ms=2", "train.lr=1", "data.augment.shift=3"])
@pytest.mark.parametrize("command", ["run", "eval"])
def test_commands_reject_training_fields(run, tmp_path, command, assignment):
    __import__(f"hybridc.cli.{command}")
    recording_arguments = [str(tmp_path / "any.npy")] if command == "run" else []
    result = CliRunner().invoke(app, [command, str(run.path), *recording_arguments, "--set", assignment])
    assert "cannot change after training" in str(result.exception)
