"""`truestep train` and `export` as a user meets them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.jobs import flags, read_json, read_lines, read_steps, train, try_train
from tests.support.models import WORDS, text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights, load
from truestep.cli.main import main


@pytest.fixture
def job(tmp_path, tiny_model):
    return {
        "model_name_or_path": tiny_model("llama"),
        "train_file": write_rows(tmp_path / "train.jsonl", token_rows(12)),
        "global_batch_size": 4,
        "output_dir": tmp_path / "run",
    }


@pytest.mark.quick
def test_a_run_leaves_the_designed_folder_and_prints_no_chatter(tmp_path, job):
    output = train(
        2, **job, validation_file=job["train_file"], eval_strategy="epoch", save_steps=4, report_to="tensorboard"
    )
    run, rows = job["output_dir"], token_rows(12)
    names = {path.name for path in run.iterdir()}
    assert names >= {"run.json", "eval_results.json", "compile.json", "checkpoint-4", "checkpoint-9", "tensorboard"}
    steps = read_steps(run)
    assert [line["epoch"] for line in steps] == pytest.approx([step / 3 for step in range(1, 10)])
    assert sum(line["tokens"] for line in steps) == 3 * sum(len(row["input_ids"]) for row in rows)
    assert [line["step"] for line in read_lines(run) if "eval_perplexity" in line] == [3, 6, 9]
    record = read_json(run / "run.json")
    assert (record["layout"]["num_processes"], record["versions"]["torch"]) == (2, torch.__version__)
    assert output.count("The model is in") == 1
    assert "Loading weights" not in output
    assert "Loading weights" in (run / "logs/rank-0.log").read_text()
    model = load(run, classifier=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(run).eos_token == "</s>"


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_a_new_head_is_the_same_on_every_layout_and_keeps_its_label_names(tmp_path, tiny_model, architecture):
    rows = [row | {"label": ["no", "yes", "maybe"][row["label"]]} for row in text_rows(9)]
    job = {"model_name_or_path": tiny_model(architecture, head=False), "text_columns": ["first", "second"]}
    job |= {"train_file": (file := write_rows(tmp_path / "rows.jsonl", rows)), "validation_file": file}
    job |= {"global_batch_size": 4, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    assert "New weights" in train(1, **job, output_dir=tmp_path / "one")
    train(2, **job, zero_stage=3, output_dir=tmp_path / "two")
    one, two = (load(tmp_path / name, classifier=True) for name in ("one", "two"))
    assert_same_weights(two.state_dict(), one.state_dict())
    assert sorted(two.config.id2label.values()) == ["maybe", "no", "yes"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "two")
    guesses = [
        two(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits.argmax().item() for row in rows
    ]
    right = [two.config.id2label[guess] == row["label"] for guess, row in zip(guesses, rows, strict=True)]
    assert read_json(tmp_path / "two/eval_results.json")["eval_accuracy"] == pytest.approx(sum(right) / 9)


def test_regression_reports_the_models_own_error(tmp_path, tiny_model):
    rows = [row | {"label": index / 4} for index, row in enumerate(text_rows(9))]
    file, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    model = tiny_model("bert", labels=3)  # its head has another size
    train(
        2,
        model_name_or_path=model,
        train_file=file,
        validation_file=file,
        text_columns="first",
        zero_stage=3,
        output_dir=run,
    )
    model, tokenizer = load(run, classifier=True), transformers.AutoTokenizer.from_pretrained(run)
    errors = [model(**tokenizer(row["first"], return_tensors="pt")).logits.item() - row["label"] for row in rows]
    results = read_json(run / "eval_results.json")
    assert [results["eval_mse"], results["eval_loss"]] == pytest.approx([sum(e * e for e in errors) / 9] * 2, rel=1e-5)


def test_plain_text_is_learned(tmp_path, job):
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[:7] * 60))
    train(**job | {"train_file": text}, max_seq_length=16, learning_rate=0.02, max_steps=25)
    assert read_steps(job["output_dir"])[-1]["loss"] < 0.5


def test_the_same_command_resumes_lengthens_or_is_refused(tmp_path, job, tiny_model):
    train(**job, max_steps=2)
    assert "already finished" in train(**job, max_steps=2)
    moved = shutil.copytree(job["model_name_or_path"], tmp_path / "moved")
    output = train(2, **job | {"model_name_or_path": moved, "global_batch_size": None}, max_steps=4, zero_stage=3)
    assert "from 2 steps to 4" in output
    assert "Keeping the run's global batch of 4" in output
    assert [line["learning_rate"] for line in read_steps(job["output_dir"])] == pytest.approx(
        [5e-5, 2.5e-5, 2.5e-5, 1.25e-5]
    )
    changes = [
        ({"learning_rate": 0.1}, "learning_rate was 5e-05, and is 0.1"),
        (
            {"train_file": write_rows(tmp_path / "other.jsonl", token_rows(12, seed=3))},
            "training data's content has changed",
        ),
        (
            {"model_name_or_path": tiny_model("llama", initializer_range=0.2)},
            "model_name_or_path's content has changed",
        ),
        ({"max_steps": 3}, "Cannot shorten"),
    ]
    for change, message in changes:
        code, output = try_train(**job | {"max_steps": 6} | change)
        assert (code, message in output) == (2, True), output


BAD_INPUT = {
    "model": ({"model_name_or_path": "./absent"}, "there is no such folder"),
    "column": ({"task": "sft", "prompt_column": "absent", "completion_column": "labels"}, "absent"),
    "length": ({"max_seq_length": 999}, "more than the model's 256 positions"),
    "evaluation": ({"eval_steps": 1}, "Give --validation_file"),
    "compiler": ({"compile": "inductor"}, "Inductor needs a C++ compiler"),
    "lora": ({"lora_r": 2, "lora_target_modules": "absent"}, "--lora_target_modules names absent"),
    "lora without a rank": ({"lora_alpha": 2}, "--lora_r above 0"),
    "attention": ({"attn_implementation": "absent"}, "absent"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(job, name, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    changes, message = BAD_INPUT[name]
    code, output = try_train(**job | changes)
    assert (code, output.count("Error: "), "Traceback" in output) == (2, 1, False), output
    assert message in output
    assert not job["output_dir"].exists()


def test_an_encoder_is_refused_as_a_language_model(job, tiny_model):
    code, output = try_train(**job | {"model_name_or_path": tiny_model("bert", head=False)})
    assert (code, "no causal language model" in output) == (2, True), output


def export(*arguments):
    return main(["export", *map(str, arguments)])


def export_in_small_shards(*arguments):
    from truestep.checkpoint import export as module

    module.SHARD_BYTES = 8000
    return export(*arguments)


def test_export_writes_any_checkpoint_as_a_model(tmp_path, job, tiny_model):
    job |= {"model_name_or_path": tiny_model("mixtral")}  # transformers stores its experts under other names
    train(3, **job, zero_stage=3, max_steps=2)
    checkpoint, expected = job["output_dir"] / "checkpoint-2", load(job["output_dir"], classifier=False).state_dict()
    assert run_ranks(1, export_in_small_shards, checkpoint, *flags(output_dir=tmp_path / "shards")) == [0]
    assert len(list((tmp_path / "shards").glob("model-*.safetensors"))) > 3
    assert_same_weights(load(tmp_path / "shards", classifier=False).state_dict(), expected, tolerance=0)
    assert run_ranks(1, export, job["output_dir"], *flags(output_dir=tmp_path / "half", dtype="bf16")) == [0]
    halves = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").state_dict()
    assert_same_weights(halves, {name: value.bfloat16() for name, value in expected.items()}, tolerance=0)
    assert run_ranks(1, export, checkpoint, *flags(output_dir=tmp_path / "half")) == [2]
    assert load_file(tmp_path / "half/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16


def test_evaluating_alone_trains_nothing(job):
    output = train(**job | {"train_file": None}, validation_file=job["train_file"], do_train=False, json=True)
    summary = json.loads(output[output.index("\n{") :])
    assert (summary["step"], summary["eval_samples"]) == (0, 12)
    assert [path.name for path in job["output_dir"].iterdir()] == ["eval_results.json", "run.json"]
