"""HTML reports, rendered in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import hybridc
from hybridc.report.html.run_page import write_report
from hybridc.report.html.sweep_page import write_sweep_page
from hybridc.sweeping.job import FailureReport
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import DIRECTORY_SPEC, TINY_SPEC, read_csv_rows, write_dataset

INJECTION_TEXT = "=<img src=x onerror=document.title='ran'>$x^$"
OFFLINE_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture
def javascript_runner(tmp_path):
    """A function that loads a page, runs a JavaScript function body in it, and returns the result."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")

    def run_script(page, body):
        script = f"<script>document.body.dataset.result = JSON.stringify((() => {{ {body} }})());</script>"
        instrumented_page = tmp_path / "probe.html"
        instrumented_page.write_text(page.read_text().replace("</body>", script + "</body>"))
        flags = [
            *OFFLINE_FLAGS.split(),
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={tmp_path / 'profile'}",
        ]
        flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        process = subprocess.run(
            [chromium, *flags, "--dump-dom", instrumented_page.as_uri()], capture_output=True, timeout=120
        )
        return json.loads(html.unescape(re.search('data-result="([^"]*)"', process.stdout.decode())[1]))

    return run_script


def test_sweep_page_sorts_tables_links_points_and_escapes_names(javascript_runner, tmp_path):
    def get_metrics(spec, seed_index, epoch):
        growth = spec.backbone.growth
        if growth == 3:
            return FailureReport(INJECTION_TEXT, is_caused_by_spec=False)
        return {"accuracy": growth / 20, "ops": 300.0 * growth}

    space = {"backbone.growth": [4, 2, 3, 12, 8], "name": [INJECTION_TEXT]}
    results = simulate_trials(open_search(tmp_path, space, spec=TINY_SPEC, search={"sampler": "grid"}), get_metrics)
    results.write_tables()
    write_sweep_page(results, page := tmp_path / "report.html")
    actual = javascript_runner(
        page,
        """
        const heading = [...document.querySelectorAll("#trials th")].find(th => th.textContent == "operations");
        const readColumn = () => [...document.querySelectorAll("#trials tbody tr")]
            .map(row => row.cells[heading.cellIndex].textContent);
        heading.click(); const ascending = readColumn();
        heading.click(); const descending = readColumn();
        const point = document.querySelector("svg a");
        location.hash = point.href.baseVal; expandLinkedDetails();
        return {ascending, descending, tooltip: point.querySelector("title").textContent,
            text: document.body.textContent, imageCount: document.images.length,
            expandedDetails: document.querySelector("details[open]").textContent,
            widths: [...document.querySelectorAll("figure svg")].map(svg => svg.clientWidth)};
        """,
    )
    assert actual["ascending"] == ["600", "1.2 k", "2.4 k", "3.6 k", ""]
    assert actual["descending"] == ["3.6 k", "2.4 k", "1.2 k", "600", ""]
    assert "backbone.growth: 4" in actual["tooltip"] and "growth: 4" in actual["expandedDetails"]
    assert INJECTION_TEXT in actual["text"] and actual["imageCount"] == 0
    assert len(actual["widths"]) >= 4 and min(actual["widths"]) > 300
    assert not re.search(r'(src|href)="(?!#|data:)', page.read_text())
    assert {row["name"] for row in read_csv_rows(results.path / "trials.csv")} == {f"'{INJECTION_TEXT}"}


def test_comparison_page_shows_raster_of_each_run(javascript_runner, tmp_path):
    data = write_dataset(tmp_path / "data", names=("bar", INJECTION_TEXT))
    runs = [
        hybridc.train(
            DIRECTORY_SPEC, data, tmp_path / name, overrides={"backbone.growth": growth, "train.epochs": 2}
        ).path
        for name, growth in (("baseline", 2), (INJECTION_TEXT, 3))
    ]
    actual = javascript_runner(
        write_report(runs, tmp_path / "comparison.html"),
        """
        const readTexts = selector => [...document.querySelectorAll(selector)].map(node => node.textContent);
        return {headings: readTexts("h2"), differences: readTexts("#differences td"), captions: readTexts("figcaption"),
            imageCount: document.images.length};
        """,
    )
    assert actual["headings"][-2:] == ["baseline", INJECTION_TEXT] and actual["imageCount"] == 0
    assert actual["differences"] == ["backbone.growth", "2", "3"]
    assert sum(caption.startswith("Spike raster") for caption in actual["captions"]) == 2


def test_report_overwrites_only_reports(tmp_path):
    run = hybridc.train(TINY_SPEC, out=tmp_path / "run", overrides={"train.epochs": 1}).path
    assert write_report([run]) == write_report([run]) == run / "report.html"
    (user_file := tmp_path / "notes.html").write_text("user content")
    with pytest.raises(hybridc.HybridcError, match="not a report"):
        write_report([run], user_file)
    assert user_file.read_text() == "user content"
