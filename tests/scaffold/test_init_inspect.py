"""Tests of `hybridc init` and `hybridc inspect` on recordings and class directories."""

import json

import numpy as np
import pytest
from PIL import Image

from hybridc.data import load_data
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.graph import build_graph, load_spec
from hybridc.scaffold.discovery import generate_spec
from hybridc.scaffold.sweep import generate_sweep
from hybridc.sweeping.config.candidate import CandidateBuilder
from hybridc.sweeping.config.load import load_sweep
from support.event_files import encode_dat, make_random_events, write_class_directories

RECORDING_NAMES = [f"{label}/{index}.npy" for label in ("[red]a", "$b^$", "c") for index in range(6)]


def test_init_copies_examples_without_overwriting(cli, root, tmp_path):
    example_count = len([*root.glob("specs/**/*.yaml"), *root.glob("sweeps/*.yaml")])
    assert f"Wrote {example_count} examples" in cli("init", cwd=tmp_path).stdout
    assert f"kept {example_count} existing files" in cli("init", cwd=tmp_path).stdout
    for path in [*root.glob("specs/*.yaml"), *root.glob("sweeps/*.yaml")]:
        assert (tmp_path / path.relative_to(root)).read_bytes() == path.read_bytes()
    (tmp_path / "specs" / "shapes.yaml").write_text("user content")
    write_class_directories(tmp_path / "shapes", RECORDING_NAMES)
    for _ in range(2):
        assert "shapes_2.yaml" in cli("init", "shapes", cwd=tmp_path).stdout.splitlines()[-1]
    assert (tmp_path / "specs" / "shapes.yaml").read_text() == "user content"
    spec = load_spec(tmp_path / "specs" / "shapes_2.yaml")
    assert load_sweep(tmp_path / "sweeps" / "shapes_2.yaml").base == load_spec(spec, {"data.split.validation": 0.3})
    assert (spec.input.size, spec.task.classes) == ((12, 16), 3)
    assert spec.data.path.resolve() == (tmp_path / "shapes").resolve()


@pytest.mark.parametrize(
    ("sensor", "duration_ms", "size", "dt_ms"),
    [((260, 346), 3000, (48, 64), 150), ((34, 34), 300, (34, 34), 30), ((3, 5), 4, (8, 8), 0.08)],
)
def test_generated_spec_covers_recordings(tmp_path, sensor, duration_ms, size, dt_ms):
    directory = write_class_directories(
        tmp_path / 'a: "b" #c', RECORDING_NAMES, size=sensor, duration_us=duration_ms * 1000
    )
    (tmp_path / "spec.yaml").write_text(generate_spec(directory, "no", directory.name, ReaderOptions(), {})[0])
    spec = load_spec(tmp_path / "spec.yaml")
    assert (spec.input.size, spec.input.dt_ms, spec.input.steps * dt_ms) == (size, dt_ms, duration_ms)
    assert load_data(spec).train.unused_event_fraction == 0


def test_one_dimensional_data_gets_mlp_and_learned_delay_sweep(tmp_path):
    directory = write_class_directories(tmp_path / "touch", RECORDING_NAMES, size=(1, 100))
    (tmp_path / "spec.yaml").write_text(generate_spec(directory, "touch", "touch", ReaderOptions(), {})[0])
    spec = load_spec(tmp_path / "spec.yaml")
    assert (spec.input.size, spec.backbone.family, spec.data.augment.shift) == ((1, 100), "mlp", (0, 0))
    assert load_data(spec).train.unused_event_fraction == 0
    (tmp_path / "sweep.yaml").write_text(generate_sweep(spec, "spec.yaml", 12))
    sweep = load_sweep(tmp_path / "sweep.yaml")
    builder = CandidateBuilder(
        lambda _, dimension: list(dimension.options)[-1] if hasattr(dimension, "options") else dimension.low
    )
    assert build_graph(builder.build_spec(sweep.base, sweep.space)).backbone.output.learns_delays


def test_init_with_dataset_copies_examples_only_on_request(cli, root, tmp_path):
    write_class_directories(tmp_path / "shapes", RECORDING_NAMES)
    cli("init", "shapes", cwd=tmp_path)
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.yaml")} == {
        "specs/shapes_2.yaml",
        "sweeps/shapes_2.yaml",
    }
    cli("init", "shapes", "--examples", cwd=tmp_path)
    assert (tmp_path / "specs" / "shapes.yaml").read_bytes() == (root / "specs" / "shapes.yaml").read_bytes()


def test_init_writes_nothing_for_invalid_dataset(cli, tmp_path):
    write_class_directories(tmp_path / "data", RECORDING_NAMES[:6])
    assert "two or more classes" in cli("init", "data", cwd=tmp_path, ok=False).stderr
    assert not (tmp_path / "specs").exists()


def test_inspect_reports_recording_statistics(cli, tmp_path):
    events = make_random_events(600_000)
    (tmp_path / "a.dat").write_bytes(encode_dat(events, "% Width 20\n% Height 14\n"))
    summary = json.loads(cli("inspect", tmp_path / "a.dat", "--json", "--out", tmp_path / "a.png").stdout)
    assert (summary["size"], summary["events"], summary["on"]) == ([14, 20], 600_000, events["p"].sum())
    assert summary["duration_ms"] == (events["t"][-1] - events["t"][0]) / 1000
    with Image.open(tmp_path / "a.png") as image:
        assert np.asarray(image.convert("RGB"))[: image.height // 2].std(axis=2).max() > 50, (
            "expected colored event pixels"
        )
    output = cli("inspect", tmp_path / "a.dat").stdout
    assert "20x14" in output
    assert "#" in output


def test_inspect_prints_class_names_verbatim(cli, tmp_path):
    output = cli(
        "inspect",
        write_class_directories(tmp_path / "data", RECORDING_NAMES),
        "--limit",
        6,
        "--out",
        tmp_path / "a.svg",
    ).stdout
    assert output.count("[red]a") == 2
    assert "18, of which 6 were read" in output
    assert "$b^$" in (tmp_path / "a.svg").read_text()


def test_inspect_accepts_empty_recording(cli, tmp_path):
    (tmp_path / "a.csv").write_text("t,x,y,p\n")
    assert "0 (0 ON)" in cli("inspect", tmp_path / "a.csv", "--out", tmp_path / "a.png").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["b.dat"], "no such file"),
        (["a.csv", "--out", "a.csv"], "must end in"),
        (["a.csv", "--time-unit", "h"], "unit"),
    ],
)
def test_inspect_rejects_invalid_arguments(cli, tmp_path, arguments, message):
    (tmp_path / "a.csv").write_text("t,x,y,p\n")
    assert message in cli("inspect", *arguments, cwd=tmp_path, ok=False).stderr
