"""No command overwrites an existing output file or run."""

import importlib
import pkgutil
import shutil
from pathlib import Path

import nir
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import hybridc.cli
from hybridc.cli.app import app
from hybridc.errors import HybridcError
from hybridc.runs import get_default_output_directory
from support.tiny_training import TINY_SPEC, make_samples, write_sweep, write_yaml

for module in pkgutil.iter_modules(hybridc.cli.__path__):
    importlib.import_module(f"hybridc.cli.{module.name}")

# For each output option: the command's arguments, and an existing file at the output path.
OUTPUT_OPTION_CASES = {
    "compile --out": ("tiny.yaml", "mine/model.py"),
    "convert --out": ("run --steps-per-frame 2", "mine/weights.pt"),
    "export --out": ("run", "mine/weights.pt"),
    "import --out": ("model.nir --step 0.001", "mine/weights.pt"),
    "init --out": ("", "mine/specs/shapes.yaml"),
    "inspect --out": ("one.npy", "mine.png"),
    "report --out": ("run", "mine.html"),
    "run --gif": ("run one.npy", "mine.gif"),
    "schema --out": ("", "mine/spec.schema.json"),
    "sweep --out": ("search.yaml", "mine/trials.csv"),
    "train --out": ("tiny.yaml --resume", "mine/weights.pt"),
}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    overrides = {"neuron.model": "relu", "head.stacks": [], "train.epochs": 1}
    return hybridc.train(TINY_SPEC, out=tmp_path_factory.mktemp("run"), overrides=overrides).path


@pytest.fixture
def project_directory(run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run_directory, "run")
    write_sweep(tmp_path, {"train.seed": [0, 1]})
    np.save("one.npy", make_samples(1)[0][0])
    nir.write("model.nir", nir.NIRGraph.from_list(nir.Linear(np.ones((2, 4))), nir.IF(np.ones(2), np.ones(2))))


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def test_every_output_option_is_covered():
    commands = typer.main.get_command(app).commands
    options = {f"{name} {flag}" for name in commands for option in commands[name].params for flag in option.opts}
    assert {option for option in options if option.endswith(("--out", "--gif"))} == set(OUTPUT_OPTION_CASES)


@pytest.mark.parametrize("option", OUTPUT_OPTION_CASES)
def test_existing_output_file_is_preserved(project_directory, option):
    (command, flag), (arguments, file_name) = option.split(), OUTPUT_OPTION_CASES[option]
    (path := Path(file_name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("original content")
    result = CliRunner().invoke(app, [command, *arguments.split(), flag, path.parts[0]])
    assert path.read_text() == "original content"
    assert command == "init" or (isinstance(result.exception, HybridcError) and "mine" in str(result.exception))


def test_force_replaces_image(project_directory):
    Path("mine.gif").write_text("old")
    assert CliRunner().invoke(app, ["run", "run", "one.npy", "--gif", "mine.gif", "--force"]).exit_code == 0
    assert Path("mine.gif").read_bytes().startswith(b"GIF")


def test_run_without_checkpoint_is_not_overwritten(project_directory):
    Path("run/checkpoint.pt").unlink()
    original_files = read_directory("run")
    with pytest.raises(HybridcError, match="no checkpoint"):
        hybridc.train("run/spec.yaml", out="run", resume=True)
    assert read_directory("run") == original_files


def test_resume_skips_empty_run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec_path = write_yaml(tmp_path / "tiny.yaml", TINY_SPEC)
    first_run = hybridc.train(spec_path, overrides={"train.epochs": 1})
    with pytest.raises(HybridcError):
        hybridc.train(spec_path, overrides={"task.classes": 99})
    assert Path("runs/tiny-2").is_dir()
    resumed_run = hybridc.train(spec_path, overrides={"train.epochs": 2}, resume=True)
    assert resumed_run.path == first_run.path and resumed_run.metrics["epochs"] == 2
    first_run.path.rename("runs/tiny-5")
    assert get_default_output_directory("tiny", resume=True) == Path("runs/tiny-5")
    assert get_default_output_directory("tiny", resume=False) == Path("runs/tiny-6")
