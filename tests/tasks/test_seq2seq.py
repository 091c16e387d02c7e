"""An encoder-decoder's generation, in training and after it, against transformers' own."""

import statistics

import pytest
import torch
import transformers

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import read_json, train, try_train
from tests.support.models import write_rows
from tests.support.words import ZERO3, job, load, pairs, save_model

rouge_scorer, sacrebleu = pytest.importorskip("rouge_score.rouge_scorer"), pytest.importorskip("sacrebleu")

PREFIX, LONGEST = "w1 w2 ", 20
# A few targets, so that a few steps teach their words and their end. The source's start tells which.
TARGETS = ["w3 w4 w5 w6", "w3 w4 w7 w8 w9 w5"]
ROWS = [
    {"body": [f"w{10 + n % 2}"] * 6 + row["source"].split(), "gist": TARGETS[: 1 + n % 2][::-1]}
    for n, row in enumerate(pairs(9))
]


@pytest.fixture(scope="module", params=["t5", "bart"])
def run(request, tmp_path_factory):
    folder, is_t5 = tmp_path_factory.mktemp("seq2seq"), request.param == "t5"
    flags = {
        "source_prefix": PREFIX,
        "max_seq_length": LONGEST,
        "predict_with_generate": True,
        "generation_max_length": 9,
    }
    flags |= {
        "optim": "adamw",
        "learning_rate": 0.01,
        "max_steps": 120 if is_t5 else 8,
        "per_device_eval_batch_size": 2,
    }
    model = save_model(folder / "model", request.param, dropout=0.1)
    if is_t5:  # it needs many steps to learn, and those take much longer on shards
        early = {"max_steps": 112, "predict_with_generate": False, "generation_max_length": None}
        train(**job(folder, model, ROWS, ROWS, **flags | early))
    flags |= ZERO3 | {"generation_num_beams": 2} if is_t5 else {"engine": "fsdp"}
    flags["sample_prompts"] = write_rows(folder / "prompts.jsonl", ROWS[:3])
    train(2, **job(folder, model, ROWS, ROWS, **flags))
    return folder / "run"


def own_texts(folder, **options):
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    sources = (tokenizer(PREFIX + " ".join(row["body"]), truncation=True, max_length=LONGEST) for row in ROWS)
    outputs = (model.generate(torch.tensor([source["input_ids"]]), **options)[0] for source in sources)
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in outputs]


@pytest.mark.quick(cases=1)
def test_the_scores_are_the_libraries_of_transformers_texts(run):
    texts = own_texts(run, max_length=9, num_beams=2 if load(run).config.model_type == "t5" else 1)
    scorer, results = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"]), read_json(run / "eval_results.json")
    for name in scorer.rouge_types:
        rows = zip(ROWS, texts, strict=True)
        best = [max(scorer.score(target, text)[name].fmeasure for target in row["gist"]) for row, text in rows]
        assert results[f"eval_{name}"] == pytest.approx(100 * statistics.fmean(best))
    streams = [[row["gist"][end] for row in ROWS] for end in (0, -1)]
    assert 0 < results["eval_bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, streams).score)
    assert {row["prediction"] for row in read_json(run / "eval_details.json")["mistakes"]} <= set(texts)
    assert try_command("report", output_file=[run.parent / "report.html", run])[0] == 0
    assert "sacreBLEU" in (run.parent / "report.html").read_text() and "eval_rougeL" in (run / "README.md").read_text()


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_reads_a_row_as_training_did(run, tmp_path, beams):
    files = {"input_file": run.parent / "eval.jsonl", "output_file": tmp_path / "out.jsonl"}
    run_command("generate", model_name_or_path=run, max_new_tokens=8, num_beams=beams, batch_size=4, **files)
    expected = own_texts(run, max_new_tokens=8, num_beams=beams)
    assert len(set(expected)) > 1
    assert [row["completion"] for row in read_rows(tmp_path / "out.jsonl")] == expected


def test_samples_in_training_are_the_models_texts(run):
    limit = 63 if load(run).config.model_type == "bart" else 128
    assert [line["completion"] for line in read_rows(run / "samples.jsonl")] == own_texts(run, max_new_tokens=limit)[:3]


def test_an_adapter_generates_with_the_models_own_settings(tmp_path):
    folder = save_model(tmp_path / "model", "bart")
    transformers.GenerationConfig.from_pretrained(
        folder, repetition_penalty=1.5, forced_bos_token_id=2
    ).save_pretrained(folder)
    train(**job(tmp_path, folder, ROWS, ROWS, lora_r=2, source_prefix=PREFIX, max_seq_length=LONGEST))
    run_command("export", output_dir=[tmp_path / "merged", tmp_path / "run"], merge=True)
    code, output = try_command(
        "generate", model_name_or_path=tmp_path / "run", prompt=" ".join(ROWS[0]["body"]), max_new_tokens=8
    )
    assert code == 0 and f"\n{own_texts(tmp_path / 'merged', max_new_tokens=8)[0]}\n" in f"\n{output}"


def test_no_score_is_kept_from_other_generation_flags(tmp_path):
    flags = job(tmp_path, save_model(tmp_path / "model", "t5"), pairs(3), pairs(2), max_steps=1)
    generating = {"predict_with_generate": True, "generation_max_length": 3}
    tested = flags | {"test_file": flags["validation_file"], "validation_file": None, "output_dir": tmp_path / "tested"}
    train(**tested)
    train(**tested, **generating)
    assert "test_rougeL" in read_json(tmp_path / "tested/test_results.json")
    flags |= generating | {"metric_for_best_model": "rougeL"}
    train(**flags)
    code, output = try_train(**flags, generation_num_beams=2)
    assert code == 2 and "--generation_num_beams has changed" in output
    assert "no longer count" in train(**flags | {"max_steps": 2}, generation_num_beams=2)
