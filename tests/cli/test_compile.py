"""The `hybridc compile` command and its diagrams."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from hybridc.report.figures.graph import draw_graph
from hybridc.report.figures.rollout import draw_rollout
from support.random_graphs import make_random_spec
from support.small_specs import make_graph, make_spec

SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


def get_svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG_NAMESPACE}text")]


def test_compile_prints_json_and_writes_files(cli, root, tmp_path):
    spec_path = root / "specs" / "densenet.yaml"
    report = json.loads(cli("compile", spec_path, "--json", "--set", "backbone.growth=16", "--out", tmp_path).stdout)
    assert [report[key] for key in ("parameters", "depth", "shortest_delay", "longest_delay")] == [256351, 7, 3, 7]
    assert (report["layers"]["pool2"]["shape"], report["layers"]["pool2"]["receptive_field"]) == ([80, 8, 8], [18, 18])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph.svg", "model.py", "rollout.svg"]


def test_report_escapes_names_and_marks_cycles(cli, root):
    output = cli("compile", root / "specs" / "custom.yaml", "--set", "name='[red]x[/oops]'").stdout
    assert "[red]x[/oops]" in output and "3-99*" in output and "43,154" in output


def test_compile_imports_neither_torch_nor_ray(root, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "hybridc", "compile", "specs/vgg.yaml", "--out", tmp_path]
    import_log = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "networkx" in imported_modules and not imported_modules & {"torch", "ray"}


def test_edited_model_file_requires_force(cli, root, tmp_path):
    model_path = tmp_path / "model.py"
    cli("compile", root / "specs" / "vgg.yaml", "--out", tmp_path)
    cli("compile", root / "specs" / "twin.yaml", "--out", tmp_path)
    model_path.write_text(edited_source := model_path.read_text().replace('"twin"', '"mine"'))
    assert "--force" in cli("compile", root / "specs" / "vgg.yaml", "--out", tmp_path, ok=False).stderr
    assert model_path.read_text() == edited_source
    cli("compile", root / "specs" / "vgg.yaml", "--out", tmp_path, "--force")
    assert '"vgg"' in model_path.read_text()


def test_invalid_spec_prints_errors_and_no_json(cli, tmp_path):
    (tmp_path / "bad.yaml").write_text("input: {size: 8, steps: 9}\nbackbone: {family: vg}\ntask: {classes: 2}\n")
    result = cli("compile", "bad.yaml", "--json", cwd=tmp_path, ok=False)
    assert result.stdout == "" and "bad.yaml:2" in result.stderr and "Did you mean 'vgg'?" in result.stderr


@pytest.mark.parametrize("draw", [draw_graph, draw_rollout])
def test_diagrams_escape_names(draw):
    svg = draw(make_graph(make_spec({"a": {"channels": 1}}, name="<script>&\x01</script>")))
    assert get_svg_texts(svg)[0].startswith("<script>& </script>") and "<script" not in svg


@pytest.mark.parametrize("seed", range(10))
def test_diagrams_show_every_layer_and_delay(seed):
    graph = make_graph(make_random_spec(seed))
    labels = get_svg_texts(draw_graph(graph))
    assert set(graph.backbone.shapes) <= set(labels) & set(get_svg_texts(draw_rollout(graph)))
    for layer in graph.backbone.layers:
        for source in {edge.source for edge in layer.edges}:
            delays = sorted({edge.delay for edge in layer.edges if edge.source == source})
            assert ",".join(map(str, delays)) in labels
