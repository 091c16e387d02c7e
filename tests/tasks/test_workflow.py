"""The steps around a run: holding out, stopping early, testing, mixing, continuing an adapter, and Trainer's flags."""

import functools
import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import truestep
from tests.support import reference, toy
from tests.support.jobs import always_sharded, flags, read_json, read_lines, read_steps, train, try_train
from tests.support.models import make_tokenizer, text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights, load, mean_loss, train_reference
from truestep.cli.main import main
from truestep.errors import UsageError

ZERO3 = {"deepspeed": json.dumps(always_sharded(3))}


@pytest.fixture
def job(tmp_path, tiny_model):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(8))
    return {"model_name_or_path": tiny_model("llama"), "train_file": rows, "output_dir": tmp_path / "run"}


def loss_of(model, rows):
    with torch.no_grad():
        return pytest.approx(
            mean_loss(model.eval(), make_tokenizer(encoder=True, token_types=True), rows).item(), rel=1e-5
        )


@pytest.mark.quick
def test_one_command_holds_out_stops_early_keeps_the_best_and_tests(tmp_path, tiny_model):
    run, test_rows = tmp_path / "run", text_rows(9, seed=5)
    job = {"model_name_or_path": tiny_model("bert", labels=3), "text_columns": ["first", "second"], "output_dir": run}
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", text_rows(40)), "validation_split_percentage": 20}
    job |= {"test_file": write_rows(tmp_path / "test.jsonl", test_rows), "early_stopping_patience": 2}
    assert "Stopping early" in train(2, **job, learning_rate=0.02, num_train_epochs=50, global_batch_size=16)
    losses = {line["step"]: line["eval_loss"] for line in read_lines(run) if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert (read_json(run / "run.json")["final_step"], max(losses)) == (best, best + 4)
    results = read_json(run / "test_results.json")
    assert (results["test_samples"], results["test_loss"]) == (9, loss_of(load(run, classifier=True), test_rows))

    written = (run / "test_results.json").stat().st_mtime_ns
    assert "test_accuracy" in train(**job, learning_rate=0.02, num_train_epochs=50)
    assert (run / "test_results.json").stat().st_mtime_ns == written
    train(**job | {"model_name_or_path": run, "output_dir": tmp_path / "again"}, do_train=False)
    assert read_json(tmp_path / "again/eval_results.json")["eval_loss"] == pytest.approx(losses[best], rel=1e-5)


@pytest.mark.gpu
def test_a_mix_takes_the_references_steps_across_a_resume_and_each_file_has_its_loss(tmp_path, job):
    first, second = token_rows(4), token_rows(6, seed=1)
    files = [write_rows(tmp_path / name, rows) for name, rows in (("first.jsonl", first), ("second.jsonl", second))]
    job |= OPTIMIZERS["sgd"] | {"train_file": files, "validation_file": files, "mix_weights": [2, 0.5]}
    job |= {"shuffle": False, "global_batch_size": 11, "metric_for_best_model": "second_loss"}
    train(2, **job, max_steps=1, zero_stage=2)
    train(**job, max_steps=2)
    epochs = first * 2 + second[:3] + first * 2 + second[3:]
    expected = train_reference(job["model_name_or_path"], epochs, first + second, batch=11, steps=2, optimizer="sgd")
    assert [line["loss"] for line in read_steps(job["output_dir"])] == pytest.approx(expected.losses, rel=1e-5)
    results, model = read_json(job["output_dir"] / "eval_results.json"), load(job["output_dir"], classifier=False)
    assert results["eval_loss"] == pytest.approx(expected.eval_loss, rel=1e-5)
    assert (results["eval_first_loss"], results["eval_second_loss"]) == (loss_of(model, first), loss_of(model, second))
    assert try_train(**job | {"mix_weights": [1, 1]}, max_steps=3)[0] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "options", "layout"),
    [
        ("llama", {"use_rslora": True}, ZERO3),
        ("llama", {"use_dora": True}, {"engine": "fsdp"}),
        ("qwen2", {"use_dora": True, "lora_modules_to_save": ["embed_tokens", "lm_head"]}, ZERO3),
        ("bert", {}, ZERO3),
    ],
)
def test_an_adapter_is_evaluated_and_trained_further_as_peft_would(tmp_path, tiny_model, architecture, options, layout):
    classifier = architecture == "bert"
    base, rows = (
        tiny_model(architecture, labels=3 if classifier else None),
        (text_rows if classifier else token_rows)(6),
    )
    data = {"text_columns": ["first", "second"] if classifier else None}
    data["validation_file"] = write_rows(tmp_path / "rows.jsonl", rows)
    job = data | OPTIMIZERS["sgd"] | {"train_file": data["validation_file"], "max_steps": 2, "shuffle": False}
    train(2, **job, **options, **layout, model_name_or_path=base, lora_r=2, output_dir=(first := tmp_path / "first"))
    config = read_json(first / "adapter_config.json")
    assert all(
        set(config["modules_to_save"]) == set(v) if isinstance(v, list) else config[k] for k, v in options.items()
    )
    start = peft.PeftModel.from_pretrained(load(base, classifier=classifier), first, is_trainable=True)
    train(**data, model_name_or_path=first, do_train=False, output_dir=tmp_path / "scores")
    assert read_json(tmp_path / "scores/eval_results.json")["eval_loss"] == loss_of(start, rows)

    train(2, **job, **layout, model_name_or_path=first, output_dir=(second := tmp_path / "second"))
    expected = train_reference(base, rows, rows, batch=16, steps=2, optimizer="sgd", model=start)
    found = peft.PeftModel.from_pretrained(load(base, classifier=classifier), second)
    assert_same_weights(found.state_dict(), expected.weights)
    code, output = try_train(**job, model_name_or_path=first, lora_r=4, output_dir=tmp_path / "third")
    assert code == 2 and "--lora_r differs" in output


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["gemma2", "bert"])
def test_label_smoothing_is_torchs(tmp_path, tiny_model, monkeypatch, architecture):
    classifier = architecture == "bert"
    base, rows = (
        tiny_model(architecture, labels=3 if classifier else None),
        (text_rows if classifier else token_rows)(6),
    )
    job = OPTIMIZERS["sgd"] | {"train_file": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 2}
    job |= {"text_columns": ["first", "second"] if classifier else None, "label_smoothing_factor": 0.3}
    train(**job, model_name_or_path=base, output_dir=tmp_path / "run")
    monkeypatch.setattr(reference, "cross_entropy", functools.partial(cross_entropy, label_smoothing=0.3))
    expected = train_reference(base, rows, rows, batch=8, steps=2, optimizer="sgd")
    assert [line["loss"] for line in read_steps(tmp_path / "run")] == pytest.approx(expected.losses, rel=1e-5)
    assert_same_weights(load(tmp_path / "run", classifier=classifier).state_dict(), expected.weights)


def test_periods_may_be_shares_and_only_records_may_be_saved(tmp_path, job):
    job |= {"validation_file": job["train_file"], "max_steps": 10, "eval_steps": 0.25, "logging_steps": 0.5}
    output = train(**job, save_steps=0.4, group_by_length=True, token="made-up", dtype="bf16")
    assert [line["step"] for line in read_lines(job["output_dir"]) if "eval_loss" in line] == [3, 6, 9, 10]
    assert {path.name for path in job["output_dir"].glob("checkpoint-*")} == {f"checkpoint-{n}" for n in (4, 8, 10)}
    assert output.count("/10  loss") == 2 and "made-up" not in output + (job["output_dir"] / "run.json").read_text()
    assert {each.dtype for each in load_file(job["output_dir"] / "model.safetensors").values()} == {torch.bfloat16}
    train(**job | {"output_dir": tmp_path / "best"}, save_strategy="best", learning_rate=0)
    assert {path.name for path in (tmp_path / "best").glob("checkpoint-*")} == {"checkpoint-3", "checkpoint-10"}


TEMPLATE = "{% for m in messages %}<turn> {{ m.content }} <end> {% endfor %}{{ '<turn> ' if add_generation_prompt }}"


@pytest.mark.parametrize("source", ["chat_template", "tokenizer_name", "file"])
def test_a_template_comes_from_a_file_or_another_model_with_its_tokens(tmp_path, job, source):
    other = make_tokenizer()
    other.add_tokens(["<turn>", "<end>"], special_tokens=True)
    other.chat_template = TEMPLATE
    other.save_pretrained(tmp_path / "other")
    (file := tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<turn>", "<s>").replace("<end>", "</s>"), "utf-16")
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    write_rows(job["train_file"], [{"messages": turns}])
    job |= {"chat_template": file} if source == "file" else {source: tmp_path / "other"}
    train(**job, max_steps=40, learning_rate=0.03)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["output_dir"])
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt")
    answer = load(job["output_dir"], classifier=False).generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(answer[0]) == (
        "<s> w1 </s> <s> w2 </s>" if source == "file" else "<turn> w1 <end> <turn> w2 <end>"
    )


def test_a_dry_run_shows_what_the_run_then_does_and_fails_on_a_missing_file(tmp_path, job):
    job |= {"lora_r": 2, "validation_split_percentage": 25, "per_device_train_batch_size": 4}
    (outcome,) = try_ranks(1, main, ["train", *flags(**job), "--dry_run", "--json"])
    shown = json.loads(outcome.output[outcome.output.index('{"model"') :].splitlines()[0])
    assert not job["output_dir"].exists()
    train(**job)
    record = read_json(job["output_dir"] / "run.json")
    assert (shown["data"]["task"], shown["recipe"]["max_steps"]) == (record["task"], record["total_steps"])
    assert shown["recipe"]["global_batch_size"] == record["recipe"]["global_batch_size"]
    assert shown["model"]["lora_alpha"] == read_json(job["output_dir"] / "adapter_config.json")["lora_alpha"]
    assert shown["data"]["max_seq_length"] == 256
    assert main(["train", *flags(**job | {"test_file": tmp_path / "absent.csv"}), "--dry_run"]) == 2


def test_warnings_are_repeated_at_the_end(job):
    output = train(**job, max_seq_length=20, max_steps=1)
    (warning,) = {line for line in output.splitlines() if line.startswith("Warning: ")}
    assert "is cut off" in warning and output.count(warning) == 2 and output.rstrip().endswith(warning)


def test_from_python_advice_names_arguments(tmp_path):
    run_ranks(1, toy.fit, tmp_path, steps=1)
    with pytest.raises(UsageError, match=r"choose another output_dir, or start afresh with overwrite_output_dir=True"):
        run_ranks(1, toy.fit, tmp_path, steps=2, recipe={"seed": 1})
    with pytest.raises(UsageError, match=r"^warmup_steps and warmup_ratio are both set"):
        truestep.Recipe(warmup_steps=1, warmup_ratio=0.1)
    with pytest.raises(UsageError, match=r"^learning_rate cannot be"):
        truestep.Recipe(learning_rate=math.nan)
    with pytest.raises(UsageError, match="a trial has its own loss"):
        run_ranks(1, toy.fit, tmp_path / "other", recipe={"label_smoothing_factor": 0.1})


def test_a_finished_run_refuses_another_type_for_its_model(job):
    train(**job, max_steps=1)
    code, output = try_train(**job, max_steps=1, dtype="bfloat16")
    assert code == 2 and "finished with --dtype float32" in output


def test_only_a_stored_run_starts_from_the_earlier_model_of_a_run_that_has_gone_on(job, tmp_path):
    train(**job, max_steps=1)
    second = job | {"model_name_or_path": job["output_dir"], "output_dir": tmp_path / "second"}
    train(**second, max_steps=1)
    record = job["output_dir"] / "run.json"
    record.write_text(json.dumps(read_json(record) | {"status": "stopped"}))
    code, output = try_train(**second | {"output_dir": tmp_path / "third"}, max_steps=1)
    assert code == 2 and "truestep export" in output
    train(**second, max_steps=2)
