"""`truestep report`, on a real run's folder and on written ones."""

import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from truestep.cli.main import main
from truestep.tools.report import tables
from truestep.tools.report.charts import charts
from truestep.tools.report.runs import read_runs

pytestmark = pytest.mark.quick

REAL_RUN = Path(__file__).parents[1] / "checkpoint" / "format-1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def paths(self, kind):
        return [found["d"] for tag, found in self.elements if tag == "path" and kind in found["class"].split()]


def write_run(folder, lines, events=(), **record):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(json.loads((REAL_RUN / "run.json").read_text()) | record))
    for name, content in (("metrics.jsonl", lines), ("events.jsonl", events)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in content))
    return folder


def steps(losses, **figures):
    return [{"step": n, "loss": loss, "examples": 8, "seconds": 0.5} | figures for n, loss in enumerate(losses, 1)]


def report(*folders):
    path = folders[0].parent / "page.html"
    assert main(["report", *map(str, folders), "--output_file", str(path)]) == 0
    return Page(path)


def coordinates(path):
    return np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", path), dtype=float).reshape(-1, 2)


def test_a_real_run_gives_a_self_contained_page_without_torch(tmp_path):
    run = shutil.copytree(REAL_RUN, tmp_path / "run")
    script = "import sys; from truestep.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", script, "report", "--json", run])
    assert json.loads(printed) == {"output_file": str(run / "report.html"), "runs": ["run"]}
    page = Page(run / "report.html")
    for expected in (
        *("Loss", "Learning rate", "Gradient norm", "Throughput, examples", "Peak memory of a rank, GiB"),
        *("stopped", "5 of 12", "3 ranks, ZeRO-2", "2.437 (step 5)", "Stopped by SIGTERM", "Ran eagerly"),
    ):
        assert expected in page.text
    assert not [found for _, found in page.elements if {"src", "href"} & found.keys()]
    assert not re.search(r"url\(|@import|https?:", page.text)


def test_points_and_marks_lie_where_the_axes_say(tmp_path):
    lines = [*steps([4, 3, 1, 2]), {"step": 2, "eval_loss": 2.0, "eval_f1": 0.5}]
    events = [{"step": 3, "event": "save"}, {"step": 3, "event": "resume"}]
    plots = {plot.title: plot for plot in charts(read_runs([write_run(tmp_path / "run", lines, events)]))}
    loss = plots["Loss"]
    x, y = ({float(label): place for place, label in axis.ticks} for axis in (loss.x, loss.y))
    expected = [(x[1], y[4]), (x[2], y[3]), (x[3], y[1]), (x[4], y[2])]
    assert coordinates(loss.drawn[0]["line"]) == pytest.approx(np.array(expected))
    assert loss.drawn[1]["dots"] == f"M{x[2]} {y[2]}h0"
    assert loss.resumes == [(0, [round(x[3])])]
    marks = {row["kind"]: row["paths"][0].split()[0] for row in loss.rows}
    assert marks == {"evals": f"M{round(x[2])}", "saves": f"M{round(x[3])}"}
    assert "eval_f1" in plots


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    losses = [2.0] * 20_000
    losses[7_776], losses[12_344], losses[15_000] = 9.0, 1.0, None
    run = write_run(tmp_path / "run", steps(losses))
    plot = charts(read_runs([run]))[0]
    band = coordinates(plot.drawn[0]["band"])
    assert band[band[:, 1].argmin()] == pytest.approx((plot.x.place(7_777), plot.y.place(9)), abs=2)
    assert band[band[:, 1].argmax()] == pytest.approx((plot.x.place(12_345), plot.y.place(1)), abs=2)
    report(run)
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_a_killed_run_with_a_skipped_step(tmp_path):
    lines = steps([3, 2, None, 2, 1])
    lines[2]["skipped"] = True
    run = write_run(tmp_path / "run", lines, status="running")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    page = report(run)
    assert page.paths("line")[0].count("M") == 2
    for expected in ("unfinished", "5 of 12", "1, first at step 3", "No findings yet"):
        assert expected in page.text


@pytest.mark.parametrize(
    "losses",
    [[], [1.0], [0, 0], [None, None], [-3, -3], [-5, 5], [1e-320, 1e-30, 1e30, 1e308], [1, 1 + 1e-15], [None] * 999],
    ids=lambda losses: str(losses[:4]),
)
def test_odd_values_stay_inside_the_chart(tmp_path, losses):
    page = report(write_run(tmp_path / "run", steps(losses, seconds=0, learning_rate=0), total_steps=None))
    assert ("No step has been taken" in page.text) == (not losses)
    for path in page.paths("line"):
        assert not re.search("nan|inf", path)
        assert all(0 <= x <= 1120 and 0 <= y <= 300 for x, y in coordinates(path))


def test_a_steps_time_is_split_without_the_first_steps(tmp_path):
    lines = steps([1] * 4, seconds=1.0, data_seconds=0.125, optimizer_seconds=0.25)
    lines[0]["seconds"] = lines[2]["seconds"] = 60
    events = [{"step": 2, "event": "save", "seconds": 2}, {"step": 2, "event": "resume"}]
    (run,) = read_runs([write_run(tmp_path / "run", lines, events)])
    assert tables.step_time(run) == {"data": 0.125, "forward and backward": 0.625, "optimizer": 0.25, "saving": 0.5}


def test_several_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    first = write_run(tmp_path / "a" / "run", steps([3, 2, 1]), hparams={"width": 4})
    second = write_run(tmp_path / "b" / "run", steps([3, 2, 1.001]), hparams={"width": 8, "depth": 2}, status="running")
    runs = read_runs([first, second])
    assert [run.name for run in runs] == [str(first), str(second)]
    assert tables.differing(tables.settings(runs)) == {"hparams.width": ["4", "8"], "hparams.depth": ["\u2013", "2"]}
    assert tables.summary(runs)["Largest gap to the first run's loss"][1] in ("0.001", "1e-3")
    assert [drawn["dashes"] for drawn in charts(runs)[0].drawn] == ["none", "9 9"]
    assert "Settings that differ" in report(first, second).text


def test_users_text_stays_text(tmp_path):
    def page_with(text, folder):
        lines = [*steps([2, 1], **{text: 1}), {"step": 2, f"eval_{text}": 1}]
        events = [{"step": 2, "event": "stop", "signal": text}]
        record = {"model": {"model_name_or_path": text}, "hparams": {text: text + "\udc80"}, "status": text}
        run = write_run(tmp_path / folder / text.replace("/", ""), lines, events, **record)
        (run / "compile.json").write_text(
            json.dumps({"backend": text, "used": True, "graphs": 0, "reasons": [text]}),
        )
        return report(run, REAL_RUN)

    text = """'"></svg></script><img src=x onerror=alert(1)>{{ 7 * 7 }}&amp;"""
    marked, plain = page_with(text, "a"), page_with("plain", "b")
    assert [(tag, *found) for tag, found in marked.elements] == [(tag, *found) for tag, found in plain.elements]
    assert marked.text.count(text) >= 8


def test_only_a_report_is_overwritten(tmp_path, capsys):
    run = write_run(tmp_path / "run", steps([1]))
    assert main(["report", str(run)]) == main(["report", str(run)]) == 0
    (tmp_path / "link.html").symlink_to(run / "run.json")
    before = (run / "run.json").read_bytes()
    for taken in (run / "run.json", tmp_path / "link.html", run):
        assert main(["report", str(run), "--output_file", str(taken)]) == 2
        assert "is not a truestep report" in capsys.readouterr().err
    assert (run / "run.json").read_bytes() == before


@pytest.mark.parametrize(
    ("given", "cause", "remedy"),
    [
        ("missing", "does not exist", "--output_dir"),
        (".", "it has no run.json", "such as run."),
        ("run/checkpoint-5", "it has no run.json", "such as run."),
        ("run/run.json", "it is a file", "such as run."),
        ("other", "damaged or not truestep's", "--output_dir"),
    ],
)
def test_a_folder_that_is_no_run_is_refused(tmp_path, monkeypatch, capsys, given, cause, remedy):
    shutil.copytree(REAL_RUN, tmp_path / "run")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "run.json").write_text("[1]")
    monkeypatch.chdir(tmp_path)
    assert main(["report", "run", given]) == 2
    message = capsys.readouterr().err
    assert cause in message and remedy in message
    assert not list(tmp_path.rglob("*.html"))
