"""Confidence intervals and seed means in reports, and the layout of tables in a narrow terminal."""

import io
import re

import pytest
from rich.console import Console

import hybridc
from hybridc.display import plots
from hybridc.report.html.run_page import write_report
from hybridc.report.html.sweep_page import write_sweep_page
from hybridc.report.terminal.sweep import SweepDisplay, build_sweep_summary
from hybridc.report.terminal.trial_tables import format_sampled_values
from hybridc.runs import stored
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.search.controller import SearchController
from hybridc.training.seeds import train_seeds
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import TINY_SPEC


def test_error_bar_matches_asymmetric_table_interval(tmp_path, monkeypatch):
    search = open_search(tmp_path, {"train.seed": [0]}, search={"finalists": False})
    results = simulate_trials(search, lambda *arguments: {"accuracy": 1.0, "samples": 2})
    rendered_axes, render_svg = [], plots.render_svg
    monkeypatch.setattr(plots, "render_svg", lambda axes: rendered_axes.append(axes) or render_svg(axes))
    write_sweep_page(results, page := tmp_path / "report.html")
    (((_, low), (_, high)),) = rendered_axes[0].collections[0].get_segments()
    assert (low, high) == pytest.approx((0.3424, 1.0), abs=1e-4)
    assert "100.00 % (34.24 to 100.00)" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("extra_objectives", [{}, {"objectives.loss": "min", "objectives.parameters": "min"}])
def test_tables_split_no_word_at_80_columns(tmp_path, root, extra_objectives):
    (directory := tmp_path / ("long-name" * 9)).mkdir()
    search = SearchController(
        load_sweep(root / "sweeps" / "nmnist.yaml", {"search.trials": 6, **extra_objectives}), directory
    )
    results = simulate_trials(
        search, lambda spec, *_: {"accuracy": 0.98 + spec.train.lr / 10, "ops": 2.41e6, "samples": 6000}
    )
    for trial in results.finalists:
        trial.sampling_errors = {"ops": 1e4, "loss": 0.01}
        for run in results.get_run_directories(trial):
            stored.write_json(run / "test.json", {"accuracy": 0.988, "samples": 10_000})
    console = Console(file=io.StringIO(), width=80)
    console.print(build_sweep_summary(results), crop=False)
    words = console.file.getvalue().split()
    expected_words = {word for trial in results.finalists for word in format_sampled_values(trial).split()}
    assert expected_words | {"parameters" if extra_objectives else "ops", "98.80", str(directory)} <= set(words)
    assert "…" not in console.file.getvalue()

    display = SweepDisplay(Console(file=io.StringIO()))
    display.update_results(results)
    with console.capture() as capture:
        console.print(display)
    assert len(capture.get().splitlines()) <= 16
    all_words = {word for trial in results.trials for word in format_sampled_values(trial).split()}
    assert {word for word in capture.get().split() if "=" in word} <= all_words


def test_seed_report_shows_mean_and_standard_error(tmp_path):
    summary = train_seeds(TINY_SPEC, 2, out=tmp_path / "seeds", overrides={"train.epochs": 1}, backend="torch")
    page = write_report([tmp_path / "seeds"]).read_text(encoding="utf-8")
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", page.partition('id="scores"')[2].partition("</table>")[0])
    validations = [stored.read_json(path)["validation"] for path in tmp_path.glob("seeds/seed-*/metrics.json")]
    for row, split, runs in ((cells[:7], "validation", validations), (cells[7:], "test", summary["runs"])):
        first_accuracy, second_accuracy = (100 * run["accuracy"] for run in runs)
        assert row[1:3] == ["2", split]
        actual = [float(text.removesuffix(" %")) for text in row[4].split(" ± ")]
        assert actual == pytest.approx(
            [(first_accuracy + second_accuracy) / 2, abs(first_accuracy - second_accuracy) / 2], abs=0.006
        )


@pytest.mark.parametrize("name", ["x.tex", "x.pdf", "x.csv"])
def test_report_rejects_non_html_suffix(tmp_path, root, name):
    with pytest.raises(hybridc.HybridcError, match=f"suffix {name[1:]}"):
        write_report([root / "tests" / "stored" / "2" / "sweep"], tmp_path / name)
    assert not list(tmp_path.iterdir())
