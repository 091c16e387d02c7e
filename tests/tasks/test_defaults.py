"""With no flag, a run gives the right model, or is refused with the cause."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import read_json, read_steps, train, try_train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.pairs import pair_rows
from truestep.inference.loading import fingerprint

WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def test_one_changed_number_in_the_base_model_is_seen(tmp_path, tiny_model):
    base = shutil.copytree(tiny_model("llama", intermediate_size=2**14), tmp_path / "base")
    job = {"model_name_or_path": base, "train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)), "lora_r": 1}
    train(**job, max_steps=1, output_dir=tmp_path / "run")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.weight"][3, 3] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    code, output = try_train(**job, max_steps=2, output_dir=tmp_path / "run")
    assert code == 2 and "model_name_or_path's content has changed" in output
    for command, flags in (
        ("generate", {"model_name_or_path": tmp_path / "run", "prompt": "w1"}),
        ("train", job | {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "further"}),
    ):
        code, output = try_command(command, **flags)
        assert code == 2 and "has changed since this adapter was trained" in output


def test_an_unfinished_output_knows_its_model_by_every_weight():
    model = torch.nn.Linear(100, 100)
    model.dtype = torch.float32
    before = fingerprint(model)
    model.weight.data[0, 1] += 1
    assert fingerprint(model) != before


def test_dpo_has_its_own_rate_and_a_reference_for_each_way_to_load_the_model(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    job = {"model_name_or_path": tiny_model("llama", **WIDE, num_key_value_heads=2), "lora_r": 1, "max_steps": 1}
    job["train_file"] = write_rows(tmp_path / "rows.jsonl", pair_rows(4))
    for name, flags, rate in (("whole", {}, 1e-6), ("4 bits", {"load_in_4bit": True, "learning_rate": 5e-5}, 5e-5)):
        train(**job, **flags, output_dir=tmp_path / name)
        (line,) = read_steps(tmp_path / name)
        assert (line["loss"], line["learning_rate"]) == (pytest.approx(math.log(2), abs=1e-6), rate)
        assert read_json(tmp_path / name / "run.json")["recipe"]["learning_rate"] == rate


def test_a_reward_model_scores_the_answers_that_generate_wrote(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("llama"), "train_file": write_rows(tmp_path / "rows.jsonl", pair_rows(4))}
    train(**job, task="reward", max_steps=1, output_dir=tmp_path / "run")
    question, answers = [{"role": "user", "content": "w1"}], ["w2", "w3 w4"]
    whole = [{"messages": [*question, {"role": "assistant", "content": answer}]} for answer in answers]
    written = [{"messages": question, "completion": answers[0]}, whole[0] | {"completion": answers[1]}]
    rewards = []
    for name, rows in (("whole", [row | {"answer": "w9"} for row in whole]), ("written", written)):
        files = {
            "input_file": write_rows(tmp_path / f"{name}.jsonl", rows),
            "output_file": tmp_path / f"{name}.out.jsonl",
        }
        run_command("predict", model_name_or_path=tmp_path / "run", **files)
        rewards.append([row["reward"] for row in read_rows(files["output_file"])])
    assert rewards[1] == pytest.approx(rewards[0], abs=1e-6) and abs(rewards[0][0] - rewards[0][1]) > 1e-3


def test_a_classifiers_own_head_stays_whole_in_4_bits(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("bert", labels=3, **WIDE), "text_columns": "first", "max_steps": 1}
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", text_rows(9)), "lora_r": 1, "load_in_4bit": True}
    train(**job, output_dir=tmp_path / "run")
    assert load_file(tmp_path / "run/adapter_model.safetensors")["base_model.model.classifier.weight"].shape == (3, 64)
    code, output = try_train(**job, lora_modules_to_save="pooler", output_dir=tmp_path / "other")
    assert code == 2 and "pooler is quantized" in output


def test_experts_are_known_in_shards_too(tmp_path, tiny_model):
    job = {
        "model_name_or_path": tiny_model("mixtral"),
        "train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)),
    }
    output = train(2, **job, lora_r=1, lora_dropout=0.1, zero_stage=3, max_steps=1, output_dir=tmp_path / "run")
    assert "The experts get no adapters" in output
