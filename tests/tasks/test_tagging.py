"""A tagger from training to its scores, its report and its predictions."""

import importlib.util

import pytest
import transformers

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import read_json, train
from tests.support.models import write_rows
from tests.support.words import TAGS, job, load, save_model, sentences, word_logits
from truestep.errors import UsageError
from truestep.tasks.token_classification.tags import TagSet

metrics = pytest.importorskip("seqeval.metrics")

ROWS = [*sentences(10, seed=1), *sentences(2, seed=1)]  # two of them twice
TEXTS = ["w1ab w2,  w3.\nw4a é w5 w6abc w7", "w9", " "]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagging")
    train(2, **job(folder, save_model(folder / "model", "bert"), sentences(15), ROWS, max_steps=2))
    return folder / "run"


def scores(predicted):
    true = [row["ner_tags"] for row in ROWS]
    return {
        name: getattr(metrics, f"{name}_score")(true, predicted) for name in ("f1", "precision", "recall", "accuracy")
    }


@pytest.mark.quick
def test_the_scores_are_seqevals_of_the_saved_model(run, tmp_path):
    model, tokenizer = load(run), transformers.AutoTokenizer.from_pretrained(run)
    predicted = [[TAGS[tag] for tag in word_logits(model, tokenizer, row["tokens"]).argmax(-1)] for row in ROWS]
    expected, results = scores(predicted), read_json(run / "eval_results.json")
    assert 0 < expected["f1"] < 1 and {name: results[f"eval_{name}"] for name in expected} == pytest.approx(expected)
    files = {"input_file": run.parent / "eval.jsonl", "output_file": tmp_path / "out.jsonl"}
    summary = run_command("predict", 2, model_name_or_path=run, compile="off", **files)
    assert summary["metrics"] == pytest.approx(expected | {"samples": 12})
    assert [row["prediction"] for row in read_rows(tmp_path / "out.jsonl")] == predicted


def test_windows_are_joined_again(run, tmp_path):
    """Training's evaluation has them on two ranks, and `predict` in several batches."""
    common = {"model_name_or_path": run, "max_seq_length": 10, "compile": "off"}
    train(
        2,
        validation_file=run.parent / "eval.jsonl",
        do_eval=True,
        do_train=False,
        output_dir=tmp_path / "eval",
        **common,
    )
    files = {"input_file": run.parent / "eval.jsonl", "output_file": tmp_path / "out.jsonl"}
    run_command("predict", batch_size=3, **common, **files)
    expected = scores([row["prediction"] for row in read_rows(tmp_path / "out.jsonl")])
    results = read_json(tmp_path / "eval/eval_results.json")
    assert results["eval_samples"] > 20
    assert {name: results[f"eval_{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("lora_r", [None, 2])
def test_plain_text_gets_the_pipelines_entities(run, tmp_path, lora_r):
    if lora_r:
        train(**job(tmp_path, save_model(tmp_path / "model", "bert", id2label={0: "a"}), sentences(15), ROWS, lora_r=2))
        run_command("export", output_dir=[tmp_path / "merged", tmp_path / "run"], merge=True)
    trained, exported = (tmp_path / "run", tmp_path / "merged") if lora_r else (run, run)
    files = {"input_file": write_rows(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS])}
    run_command("predict", model_name_or_path=trained, compile="off", output_file=tmp_path / "out.jsonl", **files)
    pipeline = transformers.pipeline("token-classification", str(exported), aggregation_strategy="first", device="cpu")
    found = [row["entities"] for row in read_rows(tmp_path / "out.jsonl")]
    assert found[0] and not found[2]
    for text, entities in zip(TEXTS[:2], found, strict=False):
        own = [each | {"word": text[each["start"] : each["end"]]} for each in pipeline(text)]
        assert entities == [each | {"score": pytest.approx(float(each["score"]), abs=1e-5)} for each in own]


def test_the_report_and_the_card_show_the_entities(run):
    details = read_json(run / "eval_details.json")
    true = [entity[0] for row in ROWS for entity in metrics.sequence_labeling.get_entities(row["ner_tags"])]
    assert {each["name"]: each["support"] for each in details["classes"]} == {kind: true.count(kind) for kind in true}
    assert try_command("report", output_file=[run.parent / "report.html", run])[0] == 0
    assert details["mistakes"][0]["label"] in (run.parent / "report.html").read_text()
    assert "`B-LOC`" in (run / "README.md").read_text()


def test_a_run_that_read_tagged_words_as_plain_text_resumes(tmp_path, tiny_model):
    (tmp_path / "a.txt").write_text("w1 B-PER\nw2 O\n\n" * 4)
    flags = {
        "model_name_or_path": tiny_model("llama"),
        "train_file": tmp_path / "a.txt",
        "output_dir": tmp_path / "run",
        "max_unknown_share": 1,  # the tiny tokenizer cannot spell the tags
    }
    train(**flags, task="causal-lm", max_steps=1)
    assert "Resuming" in train(**flags, max_steps=2) and read_json(tmp_path / "run/run.json")["task"] == "causal-lm"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[tagging\]'"):
        TagSet(TAGS).require_library("F1")
