"""The commands of docs/tutorials.md."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from conftest import run_in_process
from support.paths import REPOSITORY_ROOT
from support.simulated_sweeps import use_in_process_workers
from support.tiny_training import make_samples

pytestmark = pytest.mark.slow

TUTORIALS_TEXT = (REPOSITORY_ROOT / "docs" / "tutorials.md").read_text(encoding="utf-8")
EXTRA_OPTIONS = {
    "train": "--set train.epochs=1 --set data.limit=100",
    "sweep": "--set train.epochs=3 --set data.limit=200 --set search.trials=2 --set finalists.seeds=1",
}
EXPECTED_FILES = [
    ["runs/mine/report.html", "wave.gif"],
    ["exported/model.py"],
    ["runs/wall/report.html"],
    ["runs/tuned/weights.pt"],
]


def run_command(line):
    """Run one line of a tutorial in this process, with wildcards expanded as a shell would."""
    arguments = []
    for token in shlex.split(line):
        arguments += map(str, sorted(Path().glob(token))) if "*" in token else [token]
    if arguments[0] == "python":
        runpy.run_path(arguments[1], run_name="__main__")
        return
    assert arguments[0] == "hybridc"
    result = run_in_process([*arguments[1:], *EXTRA_OPTIONS.get(arguments[1], "").split()], ".")
    assert result.returncode == 0, line + result.stdout + result.stderr


@pytest.mark.parametrize("tutorial_index", range(len(EXPECTED_FILES)))
def test_tutorial_produces_expected_files(tutorial_index, tmp_path, monkeypatch):
    for index, (events, label) in enumerate(make_samples(40)):
        (class_directory := tmp_path / "recordings" / ["wave", "clap"][label]).mkdir(parents=True, exist_ok=True)
        np.save(class_directory / f"{index // 2 + 1:03}.npy", events)
    python_blocks = re.findall(r"```python\n(.*?)```", TUTORIALS_TEXT, re.DOTALL)
    (tmp_path / "import_model.py").write_text(python_blocks[0], encoding="utf-8")
    shell_blocks = re.findall(r"```sh\n(.*?)```", TUTORIALS_TEXT, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    with use_in_process_workers():
        for line in shell_blocks[tutorial_index].replace("\\\n", "").splitlines():
            run_command(line)
    assert len(shell_blocks) == len(EXPECTED_FILES)
    assert all((tmp_path / name).stat().st_size for name in EXPECTED_FILES[tutorial_index])
