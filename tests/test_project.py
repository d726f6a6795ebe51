"""Checks of the documentation and of each command's help."""

import os
import re

import pytest

from hybridc import neurons


@pytest.mark.slow
def test_documented_python_examples_run(root, monkeypatch):
    monkeypatch.chdir(root)
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs" / "python.md").read_text(), re.DOTALL)
    namespace = {}
    monkeypatch.setitem(neurons.SURROGATES, "arctan", neurons.SURROGATES["arctan"])  # The examples replace it.
    exec("\n".join(blocks), namespace)
    assert namespace["model"].backbone.layers["stem"].weight.grad.any()


@pytest.mark.parametrize("directory", [".", "docs"])
def test_documentation_links_resolve(root, directory):
    pages = list((root / directory).glob("*.md"))
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_command_help_has_example_and_avoids_slow_imports(cli, root):
    module_prefixes = {path.stem.partition("_")[0] for path in (root / "hybridc" / "cli").glob("[a-z]*.py")}
    for command in module_prefixes - {"app", "options"}:
        result = cli(command, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"})
        assert f"Example: hybridc {command}" in result.stdout
        assert not re.search(r" (torch|ray|numpy)$", result.stderr, re.MULTILINE)
