"""A final model's scores and details, against scikit-learn on plain transformers' predictions."""

import collections
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

from tests.support.jobs import flags, read_json, train
from tests.support.models import text_rows, write_rows
from tests.support.reference import load
from truestep.cli.main import main
from truestep.data.example import Example
from truestep.tasks.classification.details import MISTAKES, class_details, digest
from truestep.tasks.classification.scores import classification_scores


def named(rows, names):
    return [row | {"label": names[row["label"]]} for row in rows]


def plain_logits(run, rows):
    model, tokenizer = load(run, classifier=True).eval(), transformers.AutoTokenizer.from_pretrained(run)
    with torch.no_grad():
        logits = [model(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits[0] for row in rows]
    return torch.stack(logits), model.config.id2label


def text_of(row):
    return f"{row['first']} </s> {row['second']}".replace("unheard-of", "<unk>")


def assert_details(run, use, rows, **average):
    details, results = read_json(run / f"{use}_details.json"), read_json(run / f"{use}_results.json")
    logits, names = plain_logits(run, rows)
    true, guessed = [row["label"] for row in rows], [names[index] for index in logits.argmax(-1).tolist()]
    listed = [each["name"] for each in details["classes"]]
    assert set(listed) == {*true, *guessed}
    expected = metrics.precision_recall_fscore_support(true, guessed, labels=listed, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [each[name] for each in details["classes"]] == pytest.approx(values.tolist())
    matrix = metrics.confusion_matrix(true, guessed, labels=listed)
    assert details["confusion"] == [[*cell, matrix[tuple(cell)]] for cell in np.argwhere(matrix).tolist()]
    assert (details["average"], details.get("positive_class")) == (average["average"], average.get("pos_label"))
    assert results[f"{use}_f1"] == pytest.approx(metrics.f1_score(true, guessed, **average))

    keys = list(zip(map(text_of, rows), true, guessed, strict=True))
    confidences = dict(zip(keys, logits.softmax(-1).amax(-1).tolist(), strict=True))
    wrong = collections.Counter(key for key in keys if key[1] != key[2])
    found = {(each["text"], each["label"], each["prediction"]): each for each in details["mistakes"]}
    worst = sorted((confidences[key] for key in wrong), reverse=True)[:MISTAKES]
    assert [confidences[key] for key in found] == pytest.approx(worst, abs=1e-4)
    for key, mistake in found.items():
        assert (mistake["count"], mistake["confidence"]) == (wrong[key], pytest.approx(confidences[key], abs=1e-4))


@pytest.fixture
def job(tmp_path, tiny_model):
    settings = {
        "model_name_or_path": tiny_model("bert", head=False, initializer_range=0.5),
        "output_dir": tmp_path / "run",
    }
    return settings | {"text_columns": ["first", "second"], "global_batch_size": 4, "max_steps": 2, "optim": "sgd"}


@pytest.mark.quick
def test_details_are_the_final_models_and_the_same_on_every_layout(tmp_path, job):
    names = ["ant", "bee", "cat", "dog"]
    seen, unseen = named(text_rows(16, 1, 4), names), named(text_rows(140, 2, 4), names)
    seen += [row | {"first": "w1 unheard-of"} for row in seen[:4]]
    seen += [seen[0] | {"label": name} for name in names * 2]  # one text again, under every label
    files = {"a": seen[:9], "b": seen[9:], "test": unseen, "train": named(text_rows(8, 0, 4), names)}
    a, b, test, training = (write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items())
    data, run = {"validation_file": [a, b], "test_file": test}, job["output_dir"]
    best = {"eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "loss", "learning_rate": 0.02}
    output = train(**job | {"max_steps": 4}, **data, **best, train_file=training, greater_is_better=True)
    assert output.count("macro averages") == 1
    assert read_json(run / "run.json")["final_step"] < 4
    assert_details(run, "eval", seen, average="macro")
    assert_details(run, "test", unseen, average="macro")
    assert len(read_json(run / "test_details.json")["mistakes"]) == MISTAKES

    again = {"model_name_or_path": run, "text_columns": job["text_columns"], "output_dir": tmp_path / "again"}
    train(2, **again, **data, do_train=False, zero_stage=3, packing=False, per_device_eval_batch_size=5)
    for name in ("eval_details.json", "test_details.json"):
        one, two = read_json(run / name), read_json(tmp_path / "again" / name)
        assert two.pop("mistakes") == [pytest.approx(mistake, abs=1.1e-4) for mistake in one.pop("mistakes")]
        assert one == two

    assert main(["report", str(run), str(tmp_path / "again"), *flags(output_file=tmp_path / "page.html")]) == 0
    page, results = (tmp_path / "page.html").read_text(), read_json(run / "eval_results.json")
    for value in (results["eval_a_loss"], results["eval_b_loss"], read_json(run / "test_results.json")["test_loss"]):
        assert f">{value:.4g}<" in page
    assert page.count("Confusion matrix") == 4 and "unfinished" not in page


def test_with_two_classes_the_positive_one_is_named(tmp_path, job):
    rows = named(text_rows(12, classes=2), ["ham", "spam"])
    file = write_rows(tmp_path / "rows.jsonl", rows)
    assert train(**job, train_file=file, test_file=file).count("the positive class, 'spam'") == 1
    assert_details(job["output_dir"], "test", rows, average="binary", pos_label="spam")


def test_a_regressions_mistakes_are_its_largest_errors(tmp_path, job):
    rows = [row | {"label": (index - 5) / 10} for index, row in enumerate(text_rows(12))]
    file, run = write_rows(tmp_path / "rows.jsonl", rows), job["output_dir"]
    assert "f1" not in train(2, **job, train_file=file, validation_file=file).split()
    expected = [
        {"text": text_of(row), "label": row["label"], "prediction": value, "error": value - row["label"], "count": 1}
        for row, value in zip(rows, plain_logits(run, rows)[0][:, 0].tolist(), strict=True)
    ]
    expected.sort(key=lambda each: -abs(each["error"]))
    assert read_json(run / "eval_details.json") == {"mistakes": [pytest.approx(each, abs=1e-4) for each in expected]}
    assert main(["report", str(run)]) == 0
    assert "Worst mistakes" in (page := (run / "report.html").read_text()) and "Confusion matrix" not in page


@pytest.mark.parametrize(("classes", "size"), [(2, 1), (2, 3), (2, 50), (3, 1), (5, 4), (77, 60), (77, 3000)])
def test_scores_are_scikit_learns_also_where_classes_are_missing(classes, size):
    for seed in range(5):
        targets, others, is_right = np.random.default_rng(seed).integers(classes, size=(3, size))
        predictions = np.where(is_right % 2, targets, others)
        with warnings.catch_warnings(action="ignore"):
            average = "binary" if classes == 2 else "macro"
            precision, recall, f1, _ = metrics.precision_recall_fscore_support(targets, predictions, average=average)
            expected = {"f1": f1, "precision": precision, "recall": recall}
            expected["matthews_correlation"] = metrics.matthews_corrcoef(targets, predictions)
        expected["accuracy"] = metrics.accuracy_score(targets, predictions)
        assert classification_scores(targets, predictions, classes) == pytest.approx(expected, abs=1e-12)


def test_twenty_thousand_classes_need_no_matrix(tiny_model):
    tokenizer, example = transformers.AutoTokenizer.from_pretrained(tiny_model("bert")), Example(np.array([2, 5, 3]))
    targets = np.arange(20_000)
    rows = {"targets": targets, "predictions": targets // 2, "confidences": np.ones(20_000)}
    rows["digests"] = np.full(20_000, digest(example))
    tracemalloc.start()
    scores = classification_scores(targets, targets // 2, 20_000)
    details = class_details(rows, list(map(str, targets)), [example], tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and scores["accuracy"] == 1 / 20_000
    assert (len(details["classes"]), len(details["confusion"]), len(details["mistakes"])) == (20_000, 20_000, MISTAKES)
