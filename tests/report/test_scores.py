"""The final model's scores and details in `truestep report`, from written files."""

import json
from xml.etree import ElementTree

import pytest

from tests.report.test_report import report, steps, write_run

pytestmark = pytest.mark.quick


def write_scored(folder, files, lines=None, **record):
    record = {"status": "finished", "final_step": 2, "total_steps": 2, "files": list(files)} | record
    run = write_run(folder, lines or steps([2, 1]), **record)
    for name, content in files.items():
        (run / name).write_text(json.dumps(content))
    return run


def details_of(names, confusion, text="a text"):
    classes = [
        {"name": name, "precision": 0.25, "recall": 0.5, "f1": 1 / (1 + index), "support": 7}
        for index, name in enumerate(names)
    ]
    mistakes = [{"text": text, "label": names[0], "prediction": names[1], "confidence": None, "count": 3}]
    return {"note": f"About {names[0]}.", "classes": classes, "confusion": confusion, "mistakes": mistakes}


def table_after(run, heading):
    """Its cells' texts, by row."""
    report(run)
    page = (run.parent / "page.html").read_text()
    start = page.rindex("<table", 0, page.index("</table>", page.index(heading)))
    source = page[start : page.index("</table>", start)].replace("<br>", "").replace("arr;", "").replace(" &", " ")
    rows = ElementTree.fromstring(f"{source}</table>").iter("tr")
    return [["".join(cell.itertext()) for cell in row] for row in rows]


def test_the_summary_has_the_final_models_scores_and_not_the_last_ones(tmp_path):
    best = {"eval_loss": 0.5, "eval_f1": 0.75, "eval_news_loss": 0.25, "eval_samples": 1200}
    lines = [*steps([3, 2, 1]), {"step": 2} | best, {"step": 3} | best | {"eval_loss": 0.9, "eval_f1": 0.123}]
    files = {"eval_results.json": best, "test_results.json": {"test_loss": None, "test_f1": 0.7, "test_samples": 9}}
    run = write_scored(tmp_path / "run", files, lines, total_steps=10)
    assert table_after(run, "The final model") == [
        ["The final model", "loss", "f1", "news_loss", "samples"],
        ["Evaluation", "0.5", "0.75", "0.25", "1,200"],
        ["Test", "not finite", "0.7", "\u2013", "9"],
    ]
    text = report(run).text
    for expected in ("3 of 10, stopped early", "that of step 2", "Last eval_loss 0.9 (step 3)", "eval_news_loss"):
        assert expected in text
    assert "Last eval_f1" not in text


def test_a_row_is_a_label_and_a_column_a_prediction(tmp_path):
    details = details_of(["a", "b", "c"], [[0, 0, 4], [0, 2, 3], [1, 0, 7], [2, 2, 12_000]])
    run = write_scored(tmp_path / "run", {"test_details.json": details})
    header, *rows = table_after(run, "Confusion matrix")
    assert (header[1:], rows) == (list("abc"), [["a", "4", "", "3"], ["b", "7", "", ""], ["c", "", "", "12,000"]])
    assert table_after(run, "Most confused")[1:] == [["b", "a", "7 of 7"], ["a", "c", "3 of 7"]]
    assert table_after(run, "lowest F1 first")[1] == ["c", "0.250", "0.500", "0.333", "7"]
    assert "wrong on 10 of 12,014" in report(run).text


@pytest.mark.parametrize(("classes", "drawn"), [(2, 2), (77, 77), (20_000, 51)])
def test_the_matrix_keeps_the_most_confused_classes_and_all_of_their_examples(tmp_path, classes, drawn):
    confusion = [[index, index, 5] for index in range(classes)] + [[n - 1, n, 1] for n in range(1, classes)]
    details = details_of([f"c{index}" for index in range(classes)], [*confusion, [classes - 1, 0, 9]])
    run = write_scored(tmp_path / "run", {"eval_details.json": details})
    header, *rows = table_after(run, "Confusion matrix")
    assert header[1:] == [row[0] for row in rows] and len(rows) == drawn
    assert rows[header.index(f"c{classes - 1}") - 1][header.index("c0")] == "9"
    assert {sum(int(cell or 0) for cell in row[1:]) for row in rows if row[0].startswith("c")} == {6, 14}
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_labels_and_examples_stay_text(tmp_path):
    def page_with(text, folder):
        details = details_of([text, f"{text}2", f"{text}3"], [[0, 1, 2], [2, 2, 1]], text)
        files = {"test_details.json": details, "test_results.json": {f"test_{text}": 1}}
        return report(write_scored(tmp_path / folder / "run", files))

    text = """'"></td></table><img src=x onerror=alert(1)>{{ 7 * 7 }}&amp;"""
    marked, plain = page_with(text, "a"), page_with("plain", "b")
    assert [(tag, *found) for tag, found in marked.elements] == [(tag, *found) for tag, found in plain.elements]
    assert marked.text.count(text) == plain.text.count("plain") > 10


def test_files_that_are_not_the_runs_own_or_are_damaged_change_nothing(tmp_path):
    run = write_scored(tmp_path / "run", {"eval_results.json": {"eval_loss": 1}, "eval_details.json": [1]})
    before = report(run).text
    (run / "test_results.json").write_text('{"test_loss": "theirs"}')
    (run / "eval_details.json").write_text('{"classes": [')
    assert report(run).text == before and "inal model" not in before


def test_a_failed_run_says_what_that_means(tmp_path):
    text = report(write_run(tmp_path / "run", steps([2, None, None]), status="failed")).text
    assert "run failed" in text and "diverged, and has no final model" in text and "unfinished" not in text
