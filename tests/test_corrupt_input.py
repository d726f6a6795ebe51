"""Corrupt input yields a valid result or a `HybridcError`, and runs and sweeps resume after a disk-full error."""

import errno
import itertools
import random
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

import hybridc
from hybridc import HybridcError
from hybridc.data import load_data
from hybridc.graph import analyze_graph, build_graph, load_spec
from hybridc.runs import Run
from hybridc.sweeping.config.load import load_sweep
from hybridc.tasks.detect.datasets.box_files import read_labels
from hybridc.tasks.detect.labels import NO_BOX
from support.event_files import encode_aedat3, encode_aedat3_packet, encode_dat, encode_nmnist, make_random_events
from support.labelled_windows import DETECTOR_SPEC, write_box_recording
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import TINY_SPEC, read_csv_rows, write_yaml

NUMBER_TOKENS = [b"0", b"-1", b"1e99", b"9" * 30, b"nan"]
SYNTAX_TOKENS = [b"\n", b",", b";", b" ", b"{", b"[", b"&a", b"*a", b'"']
REPLACEMENT_BYTES = [b"", *NUMBER_TOKENS, *SYNTAX_TOKENS, b"\0", b"\xff"]


def iterate_mutations(content, count):
    rng = random.Random(0)
    for _ in range(count):
        mutated_content = bytearray(content)
        for _ in range(rng.choice([1, 1, 2, 5])):
            offset = rng.randrange(min(len(mutated_content), rng.choice([200, len(content)])) + 1)
            replacement = rng.choice([*REPLACEMENT_BYTES, rng.randbytes(4)])
            length = rng.choice([0, 1, 1, 4, 40, len(content)])
            mutated_content[offset : offset + length] = replacement
        yield mutated_content


def iterate_accepted_inputs(path, read, contents):
    """Yield (content, result) for each content that `read` accepts. A rejection must name the file."""
    for content in contents:
        path.write_bytes(content)
        try:
            result = read(path)
        except HybridcError as error:
            assert path.name in str(error), bytes(content)
        else:
            yield bytes(content), result


def iterate_overwrites(content, start, count):
    """Yield copies of `content` in which one byte at or after `start` is replaced."""
    rng = random.Random(0)
    for offset in rng.choices(range(start, len(content)), k=count):
        yield content[:offset] + rng.choice([b"7", b"-", b"x", b"\0", b"\xff"]) + content[offset + 1 :]


def count_missing_rows(expected, actual):
    return (Counter(map(tuple, expected)) - Counter(map(tuple, actual))).total()


def assert_yaml_matches_pyyaml(path, load, count=80):
    """Assert that each accepted file is parsed as PyYAML parses it, so that no corrupt line is skipped."""
    original_result, text, changed_count = load(path), path.read_bytes(), 0
    digit_offsets = [match.start() for match in re.finditer(rb"[1-9]", text)][-8:]
    digit_mutations = [text[:offset] + b"3" + text[offset + 1 :] for offset in digit_offsets]
    for content, result in iterate_accepted_inputs(path, load, [*digit_mutations, *iterate_mutations(text, count)]):
        write_yaml(clean_path := path.with_name("clean.yaml"), yaml.safe_load(content))
        assert result == load(clean_path), content
        changed_count += result != original_result
    assert changed_count


@pytest.mark.parametrize("name", ["custom.yaml", "rollout.yaml", "detect/wall.yaml"])
def test_corrupt_spec_is_rejected_or_matches_pyyaml(root, tmp_path, name):
    lines = (root / "specs" / name).read_text().splitlines()
    (path := tmp_path / "spec.yaml").write_text("\n".join(line.partition("#")[0] for line in lines).strip())
    assert_yaml_matches_pyyaml(path, lambda path: (spec := load_spec(path), analyze_graph(build_graph(spec))))


def test_corrupt_sweep_is_rejected_or_matches_pyyaml(root, tmp_path):
    text = (root / "sweeps" / "topology.yaml").read_text().replace("../specs", (root / "specs").as_posix())
    (path := tmp_path / "sweep.yaml").write_text(text.partition("\n")[2])
    assert_yaml_matches_pyyaml(path, lambda path: load_sweep(path).to_dict() | {"name": None})


@pytest.mark.parametrize("name", ["a.bin", "a.dat", "2.aedat", "3.aedat", "a.csv", "a.txt", "a.npy", "a.npz"])
def test_corrupt_recording_is_rejected_or_valid(tmp_path, name):
    events = make_random_events(40)
    lines = "".join(f"{t},{x},{y},{p}\n" for t, x, y, p in events.tolist())
    addresses = np.array([(y << 8 | x << 1 | p, t) for t, x, y, p in events.tolist()], ">u4")
    np.save(tmp_path / "a.npy", events)
    np.savez_compressed(tmp_path / "a.npz", **{field: events[field] for field in "txyp"})
    contents = {
        "a.bin": encode_nmnist(events),
        "a.dat": encode_dat(events),
        "2.aedat": b"#!AER-DAT2.0\r\n# AEChip: ch.unizh.ini.jaer.chip.retina.DVS128\r\n" + addresses.tobytes(),
        "3.aedat": encode_aedat3(encode_aedat3_packet(events)),
        "a.csv": f"t,x,y,p\n{lines}".encode(),
        "a.txt": lines.replace(",", " ").encode(),
    }
    if name in contents:
        (tmp_path / name).write_bytes(contents[name])
    path = tmp_path / name
    content, expected = path.read_bytes(), hybridc.read_events(path)
    assert len(expected) == len(events)

    for mutated_content, result in iterate_accepted_inputs(path, hybridc.read_events, iterate_mutations(content, 150)):
        assert result.dtype == expected.dtype and (np.diff(result["t"]) >= 0).all(), mutated_content
        assert (result["x"] >= 0).all() and (result["y"] >= 0).all(), mutated_content
        assert np.isin(result["p"], [0, 1]).all(), mutated_content
        if name == "a.npz":  # the only format with a checksum
            assert result.tolist() == expected.tolist(), mutated_content

    # Overwriting one byte changes at most one event. Timestamps are not compared, since a change may cause wraparound.
    pixel_fields = ["x", "y", "p"]
    overwrites = iterate_overwrites(content, len(content) // 2, 60)
    accepted_results = list(iterate_accepted_inputs(path, hybridc.read_events, overwrites))
    assert accepted_results
    for mutated_content, result in accepted_results:
        assert count_missing_rows(expected[pixel_fields].tolist(), result[pixel_fields].tolist()) <= 1, mutated_content
        assert len(result) <= len(expected), mutated_content


@pytest.mark.parametrize("line", ["12,x,3,1", "12,3", "12,3,4,1,5", "12,nan,4,1", "12,3,4,7", "12,\0,4,1"])
def test_invalid_text_line_is_rejected(tmp_path, line):
    lines = [f"{t},{x},{y},{p}" for t, x, y, p in make_random_events(40).tolist()]
    (path := tmp_path / "a.csv").write_text("\n".join(["t,x,y,p", *lines[:20], line, *lines[20:]]))
    with pytest.raises(HybridcError, match=r"a\.csv"):
        hybridc.read_events(path)


def test_corrupt_labels_are_rejected_or_valid(tmp_path):
    rows = write_box_recording(tmp_path / "data", 12)
    spec = load_spec(DETECTOR_SPEC, {"data.path": str(tmp_path / "data")})
    path = tmp_path / "data" / "drive_bbox.csv"
    content = path.read_bytes()

    def read_targets(_):
        data = load_data(spec)
        return data.build_split(data.catalog.entries, "training").targets

    for mutated_content, targets in iterate_accepted_inputs(path, read_targets, iterate_mutations(content, 100)):
        boxes = targets[targets[..., 4] != NO_BOX]
        assert np.isfinite(boxes).all() and (boxes[:, 2:4] > boxes[:, :2]).all(), mutated_content
    (tmp_path / "a.csv").write_bytes(content)
    np.save(tmp_path / "a_bbox.npy", np.array(rows, [(name, "f4") for name in ("t", "x", "y", "w", "h", "class_id")]))
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.1 0.2\n1 0.25 0.5 0.3 0.2\n")
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    (tmp_path / "a.xml").write_text(
        f"<annotation><size><width>9</width></size><object><name>a</name>{box}</object></annotation>"
    )
    for path in (tmp_path / name for name in ("a.csv", "a_bbox.npy", "a.txt", "a.xml")):
        content, expected = path.read_bytes(), read_labels(path)
        for mutated_content, labels in iterate_accepted_inputs(path, read_labels, iterate_mutations(content, 100)):
            assert np.isfinite(labels.boxes).all() and labels.boxes.shape == (len(labels.classes), 4), mutated_content
        overwrites = iterate_overwrites(content, len(content) // 2, 150)
        accepted_results = list(iterate_accepted_inputs(path, read_labels, overwrites))
        assert accepted_results
        for mutated_content, labels in accepted_results:
            assert count_missing_rows(expected.boxes.tolist(), labels.boxes.tolist()) <= 1, mutated_content
            assert len(labels.boxes) == len(expected.boxes), mutated_content


def simulate_disk_full(monkeypatch, write_count):
    """Make each write after the first `write_count` store half of its bytes and fail."""
    write_counter, original_write_bytes = itertools.count(), Path.write_bytes

    def write_bytes(path, content):
        if next(write_counter) < write_count or "kernels" in path.parts:
            return original_write_bytes(path, content)
        original_write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


@pytest.mark.slow
def test_training_resumes_after_disk_full_at_any_write(tmp_path):
    reference_run = hybridc.train(TINY_SPEC, out=tmp_path / "reference")
    for write_count in range(12):
        output_directory = tmp_path / str(write_count)
        with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(OSError, match="No space"):
            simulate_disk_full(monkeypatch, write_count)
            hybridc.train(TINY_SPEC, out=output_directory)
        with suppress(HybridcError):  # Raised if no epoch has been saved.
            hybridc.load(Run.open(output_directory))
        resumed_run = hybridc.train(TINY_SPEC, out=output_directory, resume=True)
        assert (resumed_run.path / "weights.pt").read_bytes() == (reference_run.path / "weights.pt").read_bytes()


@pytest.mark.slow
def test_sweep_resumes_after_disk_full_at_any_write(tmp_path):
    for write_count in range(18):
        output_directory, space = tmp_path / str(write_count), {"backbone.growth": [2, 3, 4]}
        search = open_search(output_directory, space)
        with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(OSError, match="No space"):
            simulate_disk_full(monkeypatch, write_count)
            simulate_trials(search)
        finished_numbers = [trial.number for trial in search.results.trials if trial.state == "complete"]
        resumed_search = open_search(output_directory, space)
        resumed_numbers = [trial.number for trial in resumed_search.results.trials if trial.state == "complete"]
        assert resumed_numbers == finished_numbers
        simulate_trials(resumed_search).write_tables()
        rows = read_csv_rows(output_directory / "out" / "trials.csv")
        assert sorted(row["backbone.growth"] for row in rows) == ["2", "3", "4"]
