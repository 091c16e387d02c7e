"""`truestep predict`."""

import csv
import re

import pytest
import torch
import transformers

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import read_json, train
from tests.support.models import text_rows, write_rows

pytestmark = pytest.mark.gpu
ROWS = text_rows(41)


@pytest.fixture
def job(tmp_path):
    files = {"input_file": write_rows(tmp_path / "in.jsonl", ROWS), "output_file": tmp_path / "out.jsonl"}
    return {"text_columns": ["first", "second"], **files}


def own_logits(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    return torch.cat([model(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits for row in ROWS])


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [("bert", 1, {"compile": "aot_eager"}), ("llama", 2, {"batch_size": 5}), ("deberta-v2", 1, {})],
)
def test_scores_equal_transformers_in_input_order(job, tiny_model, name, ranks, settings):
    folder = tiny_model(name, labels=3)
    summary = run_command("predict", ranks, model_name_or_path=folder, **job, **settings)
    rows, expected = read_rows(job["output_file"]), own_logits(folder).softmax(-1)
    assert [{key: row[key] for key in ROWS[0]} for row in rows] == ROWS
    torch.testing.assert_close(torch.tensor([list(row["scores"].values()) for row in rows]), expected)
    assert [row["prediction"] for row in rows] == [f"LABEL_{index}" for index in expected.argmax(-1).tolist()]
    assert all(row["score"] == row["scores"][row["prediction"]] for row in rows)
    right = sum(row["prediction"] == f"LABEL_{row['label']}" for row in rows)
    assert summary["metrics"]["accuracy"] == right / len(ROWS)
    assert any("Not packing" in notice for notice in summary["notices"]) == (name == "deberta-v2")


def test_a_regressor_gives_numbers_and_skips_missing_labels_in_metrics(job, tiny_model):
    folder = tiny_model("bert", labels=1)
    write_rows(job["input_file"], [ROWS[0] | {"label": None}, *ROWS[1:]])
    metrics = run_command("predict", model_name_or_path=folder, **job)["metrics"]
    expected = own_logits(folder)[:, 0]
    torch.testing.assert_close(torch.tensor([row["prediction"] for row in read_rows(job["output_file"])]), expected)
    errors = expected - torch.tensor([row["label"] for row in ROWS])
    assert metrics["samples"] == 40 and metrics["mse"] == pytest.approx(errors[1:].square().mean().item(), rel=1e-5)


def test_an_adapters_checkpoint_names_its_labels_and_repeats_the_runs_metrics(job, tiny_model, tmp_path):
    data = write_rows(job["input_file"], [row | {"label": "abc"[row["label"]]} for row in ROWS])
    files = {"train_file": data, "validation_file": data, "output_dir": tmp_path / "run"}
    base = tiny_model("bert", head=False)
    train(model_name_or_path=base, text_columns=job["text_columns"], max_steps=2, lora_r=2, learning_rate=0.01, **files)
    metrics = run_command("predict", model_name_or_path=tmp_path / "run/checkpoint-2", **job)["metrics"]
    assert (
        metrics.items()
        <= {key[5:]: value for key, value in read_json(tmp_path / "run/eval_results.json").items()}.items()
    )
    assert list(read_rows(job["output_file"])[0]["scores"]) == ["a", "b", "c"]


def test_csv_cells_stay_text_and_odd_rows_are_announced(tiny_model, tmp_path):
    texts = ["=1+1", " @w1", "\t-w2", "-1.5", "w1 " * 300, ""]
    rows = write_rows(tmp_path / "in.jsonl", [{"text": text, "+x": 1, "label": "new"} for text in texts])
    job = {"model_name_or_path": tiny_model("bert", labels=3), "input_file": rows, "output_file": tmp_path / "out.csv"}
    notices = " ".join(run_command("predict", **job)["notices"])
    with job["output_file"].open(newline="") as file:
        header, *cells = csv.reader(file)
    assert header == ["text", "'+x", "label", "prediction", "score", "scores"]
    assert [row[0] for row in cells] == ["'=1+1", "' @w1", "'\t-w2", *texts[3:]]
    assert "truncated to 256 tokens (line 5)" in notices and "empty text (line 6)" in notices
    assert "No metrics" in notices and "'new' is unknown" in notices


@pytest.mark.parametrize(("name", "settings"), [("llama", {}), ("bert", {"head": False})])
def test_a_model_without_a_classifier_is_refused(job, tiny_model, name, settings):
    code, output = try_command("predict", model_name_or_path=tiny_model(name, **settings), **job)
    assert code == 2 and "needs a classifier" in output and not job["output_file"].exists()


@pytest.mark.parametrize("kind", ["single_label_classification", "multi_label_classification"])
def test_top_k_keeps_the_highest_scores_and_the_prediction(job, tiny_model, kind):
    folder = tiny_model("bert", labels=1001, problem_type=kind)
    notices = run_command("predict", model_name_or_path=folder, **job, top_k=3)["notices"]
    logits = own_logits(folder)
    scores = logits.sigmoid() if kind.startswith("multi") else logits.softmax(-1)
    for row, own in zip(read_rows(job["output_file"]), scores, strict=True):
        assert list(row["scores"]) == [f"LABEL_{index}" for index in own.topk(3).indices]
        torch.testing.assert_close(torch.tensor(list(row["scores"].values())), own.topk(3).values)
        above = [f"LABEL_{index}" for index in (own > 0.5).nonzero()[:, 0]]
        assert row["prediction"] == (above if kind.startswith("multi") else f"LABEL_{own.argmax()}")
    assert not any("--top_k" in notice for notice in notices)


def test_huge_rows_are_announced_and_a_regressor_refuses_top_k(job, tiny_model):
    code, output = try_command("predict", model_name_or_path=tiny_model("bert", labels=1), **job, top_k=1)
    assert code == 2 and "gives none" in output
    notices = run_command("predict", model_name_or_path=tiny_model("bert", labels=1001), **job)["notices"]
    (size,) = re.findall(r"Warning: .* about (\d+) kB", "\n".join(notices))
    assert int(size) * 1000 == pytest.approx(job["output_file"].stat().st_size / len(ROWS), rel=0.15)
