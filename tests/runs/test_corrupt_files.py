"""A corrupt stored file either loads with its original content, or raises an error that names it before any write."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import hybridc
from hybridc import HybridcError
from hybridc.emit.source import emit_torch
from hybridc.runs import Run, stored
from hybridc.runs.archives import load_tensors
from hybridc.runs.run import serialize_tensors
from hybridc.sweeping import open_results
from hybridc.sweeping.search.study import Study
from support.paths import STORED_DIRECTORY
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import write_yaml


def flip_bits(content, offset, mask=0x40):
    return content[:offset] + bytes([content[offset] ^ mask]) + content[offset + 1 :]


def corrupt_file(path):
    """Change one bit of a tensor, or of the middle byte of any other file."""
    content = path.read_bytes()
    offset = len(content) // 2
    if path.suffix == ".pt":
        with zipfile.ZipFile(path) as archive:
            tensors = [archive.read(name) for name in archive.namelist() if "/data/" in name]
        offset = content.index(max(tensors, key=len)) + 3
    path.write_bytes(flip_bits(content, offset, 0x40 if path.suffix == ".pt" else 0x80))


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_rejected_without_writes(path, directory, operation):
    original_files = read_directory(directory)
    with pytest.raises(HybridcError, match=f"{re.escape(str(path))}: cannot be read"):
        operation()
    assert read_directory(directory) == original_files


def copy_stored_directory(name, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / name, tmp_path / "copy")


@pytest.mark.parametrize("masks", [[0x10], pytest.param([1, 2, 4, 8, 0x20, 0x40, 0x80], marks=pytest.mark.full)])
def test_bit_flips_never_change_loaded_tensors(masks):
    tensors = {"weight": torch.arange(1.0, 9.0)}
    content, rejected_offsets = serialize_tensors(tensors), set()
    for offset in range(len(content)):
        for mask in masks:
            try:
                actual = load_tensors(flip_bits(content, offset, mask), Path("weights.pt"))
            except HybridcError:
                rejected_offsets.add(offset)
            else:
                torch.testing.assert_close(actual, tensors, rtol=0, atol=0)
    tensor_offset = content.index(tensors["weight"].numpy().tobytes())
    assert rejected_offsets >= set(range(tensor_offset, tensor_offset + 32))


def test_bit_flips_in_json_are_rejected(tmp_path):
    record = {"accuracy": 0.75, "names": ["ä", "b"], "samples": 12}
    stored.write_json(path := tmp_path / "test.json", record)
    content = path.read_bytes()
    path.write_bytes(content.replace(b"\n", b"\r\n"))
    assert stored.read_json(path) == record
    for offset in range(len(content)):
        path.write_bytes(flip_bits(content, offset, 1))
        with pytest.raises(HybridcError, match=r"test\.json"):
            stored.read_json(path)


@pytest.mark.parametrize("name", ["1/run/weights.pt", "2/run/weights.pt", "2/run/manifest.json.gz", "2/run/run.json"])
def test_corrupt_run_is_rejected_for_evaluation_and_transfer(name, tmp_path):
    directory = copy_stored_directory(Path(name).parent, tmp_path)
    corrupt_file(path := directory / Path(name).name)
    assert_rejected_without_writes(path, tmp_path, lambda: hybridc.evaluate(directory, backend="torch"))
    for field in "train.weights_from", "train.teacher":
        with pytest.raises(HybridcError, match=re.escape(str(path))):
            hybridc.train(directory / "spec.yaml", out=tmp_path / "new", overrides={field: str(directory)})


@pytest.mark.parametrize("version", ["1", "2"])
def test_corrupt_checkpoint_does_not_overwrite_weights(version, tmp_path):
    directory = copy_stored_directory(f"{version}/run", tmp_path)
    corrupt_file(path := directory / "checkpoint.pt")
    spec_path = directory / "spec.yaml"
    assert_rejected_without_writes(path, tmp_path, lambda: hybridc.train(spec_path, out=directory, resume=True))


def test_metrics_without_checksum_require_all_fields(tmp_path):
    path = copy_stored_directory("2/run", tmp_path) / "metrics.json"
    path.write_text(path.read_text().replace('"epochs"', '"epochr"'))
    assert_rejected_without_writes(path, tmp_path, lambda: Run(path.parent).metrics)


@pytest.mark.parametrize(
    "name",
    ["study.log", "sweep.json", "trials/001/weights.pt", "trials/000/manifest.json.gz", "finalists/000/test.json"],
)
def test_corrupt_sweep_is_not_resumed(name, tmp_path):
    directory = copy_stored_directory("2/sweep", tmp_path)
    definition = stored.read_json(directory / "sweep.json")
    write_yaml(tmp_path / "base.yaml", definition["base"])
    search = {"trials": 2, "finalists": {"count": 1, "seeds": 1}}
    sweep_fields = {"spec": "base.yaml", "space": definition["sweep"]["space"], "search": search}
    sweep_path = write_yaml(tmp_path / "sweep.yaml", sweep_fields)
    corrupt_file(path := directory / name)
    assert_rejected_without_writes(path, tmp_path, lambda: hybridc.sweep(sweep_path, out=directory, resume=True))


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content.replace(b"0.625", b"0.925", 1),
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[:-3] + b"\n",
    ],
    ids=["changed score", "zeroed half", "invalid last line"],
)
def test_corrupt_journal_is_rejected(corrupt_content, tmp_path):
    space = {"backbone.growth": [2]}
    search = open_search(tmp_path, space)
    stored.write_json(tmp_path / "out" / "sweep.json", search.sweep.to_dict())
    simulate_trials(search, lambda *_: {"accuracy": 0.625})
    path = tmp_path / "out" / "study.log"
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert_rejected_without_writes(path, tmp_path, lambda: open_results(path.parent))
    assert_rejected_without_writes(path, tmp_path, lambda: Study(search.sweep.config, path))


def test_exported_model_rejects_corrupt_weights(tmp_path):
    path, namespace = copy_stored_directory("2/run", tmp_path) / "weights.pt", {"__name__": __name__}
    exec(emit_torch(hybridc.load(path.parent).graph), namespace)
    assert not namespace["load"](path).training
    corrupt_file(path)
    with pytest.raises(ValueError, match=r"weights\.pt is corrupt"):
        namespace["load"](path)
