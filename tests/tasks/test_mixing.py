"""What a job may start from and mix: a recipe's data sets, plain text beside conversations, an adapter on the Hub."""

import subprocess
import sys

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.hub import start_hub
from tests.support.jobs import flags, read_json, read_steps, train
from tests.support.models import WORDS, make_tokenizer, token_rows, write_rows
from tests.support.pairs import pair_rows
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from tests.support.rollouts import SGD, load
from truestep.cli.main import main

TEMPLATE = "{% for m in messages %}{{ 'w90' if m.role == 'user' else 'w91' }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}w91 {% endif %}"


def chats(count):
    turns = ([("user", f"w{n} w7"), ("assistant", f"w8 w{n + 1}")] for n in range(count))
    return [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]


@pytest.mark.parametrize("text_first", [True, False])
def test_plain_text_is_learned_whole_beside_a_conversations_answers(tmp_path, tiny_model, text_first):
    (text := tmp_path / "notes.txt").write_text(" ".join(WORDS[:30]))
    files = [text, write_rows(tmp_path / "chats.jsonl", chats(2))][:: 1 if text_first else -1]
    job = {"model_name_or_path": tiny_model("llama"), "chat_template": TEMPLATE, "output_dir": tmp_path / "run"}
    train(**job | SGD, train_file=files, max_steps=1, task=None if text_first else "sft")
    model, texts = load(tiny_model("llama")), [(text.read_text() + " </s>", 1)]
    texts += [(f"w90 w{n} w7 </s> w91 w8 w{n + 1} </s>", 5) for n in range(2)]
    rows = [(torch.tensor(make_tokenizer()(words).input_ids), start) for words, start in texts]
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, n - 1 : -1], ids[n:], reduction="none")
        for ids, n in rows
    ]
    assert read_steps(tmp_path / "run")[0]["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert read_json(tmp_path / "run/run.json")["task"] == "sft"


def test_a_recipe_of_trls_trains_on_its_mixture(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    for name, count in (("one", 12), ("two", 9)):
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "train.jsonl", [row | {"note": "x"} for row in chats(count)])
        write_rows(tmp_path / name / "test.jsonl", [row | {"note": "x"} for row in chats(40)[-2:]])
    parts = [
        {"path": str(tmp_path / name), "columns": ["messages"], "fraction": x} for name, x in (("one", 2), ("two", 1))
    ]
    recipe = {"model_name_or_path": str(tiny_model("llama")), "datasets": parts, "use_peft": True, "max_length": 64}
    recipe |= {
        "chat_template": TEMPLATE,
        "output_dir": str(tmp_path / "run"),
        "num_train_epochs": 1,
        "report_to": "none",
    }
    (file := tmp_path / "sft.yaml").write_text(yaml.safe_dump(recipe))
    assert run_ranks(1, main, ["train", str(file), "--compile", "off"]) == [0]
    assert sum(step["examples"] for step in read_steps(tmp_path / "run")) == 12 + 6
    assert read_json(tmp_path / "run/eval_results.json")["eval_samples"] == 4
    assert read_json(tmp_path / "run/adapter_config.json")["r"] == 16


def test_trls_file_for_preferences_has_no_dropout_in_its_adapters(tmp_path, tiny_model):
    recipe = {"model_name_or_path": str(tiny_model("llama")), "use_peft": True, "task": "dpo", "max_steps": 3}
    recipe |= {"train_file": str(write_rows(tmp_path / "a.jsonl", pair_rows(9))), "learning_rate": 0.01}
    for name, rate in (("none", 0), ("half", 0.5)):
        (file := tmp_path / "a.yaml").write_text(yaml.safe_dump(recipe | {"lora_dropout": rate}))
        assert run_ranks(1, main, ["train", str(file), "--compile", "off", "--output_dir", str(tmp_path / name)]) == [0]
    none, half = ([step["loss"] for step in read_steps(tmp_path / name)] for name in ("none", "half"))
    assert half == pytest.approx(none, rel=1e-5) and none[0] != none[2]


def test_an_adapter_on_the_hub_is_trained_further(tmp_path, tiny_model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    peft.get_peft_model(load(tiny_model("llama")), config).save_pretrained(tmp_path / "adapter")
    job = SGD | {"train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)), "max_steps": 1}
    train(**job, model_name_or_path=tmp_path / "adapter", output_dir=tmp_path / "expected")
    server, environment = start_hub(tmp_path)
    server.files |= {path.name: path.read_bytes() for path in (tmp_path / "adapter").glob("adapter_*")}
    words = flags(**job, model_name_or_path="me/run", output_dir=tmp_path / "run", token="reader", report_to="none")
    with server:
        done = subprocess.run([sys.executable, "-m", "truestep", "train", *words], env=environment, capture_output=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    assert_same_weights(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("run", "expected")))
