"""With no flag, a run gives the right model, or is refused with the cause."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import always_sharded, read_json, read_steps, train, try_train
from tests.support.models import make_tokenizer, text_rows, token_rows, write_rows
from tests.support.pairs import pair_loss, pair_rows
from truestep.inference.loading import fingerprint

WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


@pytest.mark.quick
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


TEMPLATE = (
    "{% for turn in messages %}{{ 'w90 ' if turn.role == 'user' else 'w91 ' }}{{ turn.content }} w92 {% endfor %}"
    "{{ 'w91 ' if add_generation_prompt }}"
)
SGD = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "lr_scheduler_type": "constant", "max_steps": 2}


@pytest.fixture(scope="module")
def instruct(tiny_model, tmp_path_factory):
    """A twin of the tiny model, with a template whose tokens that model has rows for and does not stop at."""
    folder = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("instruct") / "model")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["w90", "w91", "w92"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def test_generation_asks_as_training_did(tmp_path, instruct):
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": f"w{n}", "output": "w5"} for n in range(4)])
    job = {"train_file": rows, "validation_file": rows, "sample_prompts": rows, "max_steps": 1}
    train(**job, model_name_or_path=instruct, output_dir=(run := tmp_path / "run"))
    model, tokenizer = (
        auto.from_pretrained(run) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "w0"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = tokenizer.decode(model.generate(**ids, max_new_tokens=8)[0, 4:], skip_special_tokens=True).split()
    assert read_rows(run / "samples.jsonl")[0]["completion"].split()[: len(expected)] == expected
    assert (
        run_command("generate", model_name_or_path=run, prompt="w0", max_new_tokens=8)["completion"].split() == expected
    )
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [3, 96] and tokenizer.eos_token == "w92"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "is_tied", "layout"),
    [(1, True, {}), (2, False, {"engine": "fsdp"}), (2, True, {"deepspeed": json.dumps(always_sharded(3))})],
    ids=["torch", "fsdp", "zero3"],
)
def test_an_end_token_that_the_model_has_not_learned_gets_a_trained_row(
    tmp_path, tiny_model, instruct, ranks, is_tied, layout
):
    base = tiny_model("llama", tie_word_embeddings=is_tied)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"w{n}", "completion": "w5 w6"} for n in range(4)])
    job = {
        "model_name_or_path": base,
        "chat_template": instruct,
        "train_file": rows,
        "lora_r": 1,
        "global_batch_size": 4,
    }
    output = train(ranks, **job, **SGD, **layout, save_steps=1, output_dir=(run := tmp_path / "run"))
    assert "full logits" not in output and read_json(run / "base_config.json")["eos_token_id"] == [3, 96]
    run_command("export", output_dir=[tmp_path / "first", run / "checkpoint-1"])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "first", is_trainable=True)
    ids = torch.tensor([[94, 4 + n, 96, 95, 9, 10, 96] for n in range(4)])
    (loss := model(ids, labels=torch.where(torch.arange(7) < 4, -100, ids)).loss).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    expected = peft.get_peft_model_state_dict(model)
    assert read_steps(run)[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert sum("trainable_tokens" in name for name in expected) == 2 - is_tied
    torch.testing.assert_close(load_file(run / "adapter_model.safetensors"), expected, rtol=0, atol=1e-5)


@pytest.mark.gpu
def test_a_preference_runs_model_is_scored_against_its_own_reference_or_a_named_one(tmp_path, tiny_model):
    base, other = tiny_model("llama"), tiny_model("llama", tie_word_embeddings=True)
    data = write_rows(tmp_path / "rows.jsonl", rows := pair_rows(4))
    train(model_name_or_path=base, train_file=data, **SGD, output_dir=(run := tmp_path / "run"))
    load, scoring = transformers.AutoModelForCausalLM.from_pretrained, {"validation_file": data, "do_train": False}
    for name, reference, flags in (("own", base, {}), ("named", other, {"ref_model": other})):
        train(model_name_or_path=run, **scoring, **flags, output_dir=tmp_path / name)
        losses = [pair_loss("sigmoid", load(run), load(reference), make_tokenizer(), row)[0].item() for row in rows]
        assert read_json(tmp_path / name / "eval_results.json")["eval_loss"] == pytest.approx(sum(losses) / 4, abs=1e-5)
    code, output = try_train(model_name_or_path=base, **scoring, output_dir=tmp_path / "unknown")
    assert code == 2 and "Give --ref_model" in output
    train(model_name_or_path=run, train_file=data, ref_model=other, max_steps=1, output_dir=tmp_path / "further")
    assert read_steps(tmp_path / "further")[0]["loss"] == pytest.approx(sum(losses) / 4, abs=1e-5)


def test_a_reward_model_starts_from_a_language_models_adapter(tmp_path, tiny_model, instruct):
    pairs = [{"prompt": f"w{n}", "chosen": "w5", "rejected": "w6"} for n in range(4)]
    base, rows = tiny_model("llama"), write_rows(tmp_path / "rows.jsonl", pairs)
    job = {"model_name_or_path": base, "chat_template": instruct, "completion_column": "chosen", "task": "sft"}
    train(**job, train_file=rows, lora_r=1, **SGD, output_dir=(sft := tmp_path / "sft"))
    job = {"model_name_or_path": sft, "train_file": rows, "task": "reward", "learning_rate": 1e-12, "max_steps": 1}
    train(**job, output_dir=tmp_path / "reward")
    kinds = {"sft": transformers.AutoModelForCausalLM, "reward": transformers.AutoModelForSequenceClassification}
    models = [
        peft.PeftModel.from_pretrained(kind.from_pretrained(base, num_labels=1), tmp_path / name)
        for name, kind in kinds.items()
    ]
    ids = torch.tensor([[94, 5, 96]])
    torch.testing.assert_close(*(model(ids, output_hidden_states=True).hidden_states[-1] for model in models))
    files = {"input_file": rows, "output_file": tmp_path / "out.jsonl"}
    run_command("predict", model_name_or_path=tmp_path / "reward", **files)
    row = read_rows(files["output_file"])[0]
    ids = make_tokenizer()(f"w90 {row['prompt']} w92 w91 {row['chosen']} w92", return_tensors="pt").input_ids
    assert row["chosen_reward"] == pytest.approx(models[1](ids).logits.item(), abs=1e-5)


def test_weights_and_modules_that_the_model_lacks_are_refused(tmp_path, tiny_model):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    job = {"model_name_or_path": base, "train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)), "max_steps": 1}
    code, output = try_train(**job, lora_r=1, lora_target_modules=["q_proj", "v_prj"], output_dir=tmp_path / "run")
    assert code == 2 and "names v_prj" in output
    weights = load_file(base / "model.safetensors")
    save_file({f"module.{name}": each for name, each in weights.items()}, base / "model.safetensors", {"format": "pt"})
    code, output = try_train(**job, output_dir=tmp_path / "run")
    assert code == 2 and "would be random" in output


@pytest.mark.parametrize("kind", ["MBart50Tokenizer", "MBartTokenizer"])
def test_a_translation_is_marked_with_its_languages(tmp_path, kind):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁cat", "▁Katze"]
    tokenizer = getattr(transformers, kind)(vocab=[(piece, -1.0) for piece in pieces])
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.MBartConfig(
        vocab_size=len(tokenizer), d_model=8, dropout=0.0, decoder_start_token_id=2, **sizes
    )
    (model := transformers.MBartForConditionalGeneration(config)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [{"translation": {"fr": "cat", "de": "Katze"}}])
    job = {"model_name_or_path": tmp_path / "base", "train_file": rows, "max_steps": 1}
    train(**job, source_lang="fr", target_lang="de_DE", output_dir=(run := tmp_path / "run"))
    tokenizer.src_lang, tokenizer.tgt_lang = "fr_XX", "de_DE"
    batch = tokenizer("cat", text_target="Katze", return_tensors="pt")
    assert read_steps(run)[0]["loss"] == pytest.approx(model(**batch).loss.item(), abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(run)("cat").input_ids == batch.input_ids[0].tolist()
    written = transformers.AutoModelForSeq2SeqLM.from_pretrained(run).generate(batch.input_ids, max_new_tokens=3)
    assert tokenizer.convert_tokens_to_ids("de_DE") in written[0, :2]
