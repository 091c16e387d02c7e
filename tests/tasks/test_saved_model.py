"""A run's folder is the model that was trained, as transformers or peft alone load it and would save it."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import truestep
from tests.support import toy
from tests.support.hub import COMMANDS, QuietHandler
from tests.support.jobs import always_sharded, flags, read_json, read_steps, train, try_train
from tests.support.models import (
    ARCHITECTURES,
    DECODER,
    make_tokenizer,
    save_model_with_code,
    text_rows,
    token_rows,
    write_rows,
)
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights, load, mean_loss
from truestep.cli.main import main

ROWS = token_rows(6)
IDS = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.1}
EXPERTS = DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
OTHERS = {"qwen3_moe": EXPERTS, "falcon_h1": DECODER | MAMBA, "phi3": DECODER, "phimoe": ARCHITECTURES["mixtral"]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4}
LINEAR_ATTENTION |= {"linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MULTIMODAL = {
    "gemma3": (ARCHITECTURES["gemma3_text"], VISION, {"mm_tokens_per_image": 1}),
    "mistral3": (DECODER | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 8}, {}),
    "qwen3_5": (DECODER | LINEAR_ATTENTION, {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1,
                                             "out_hidden_size": 24, "num_position_embeddings": 4}, {}),
}  # fmt: skip


def save_model(path, architecture, **changes):
    if architecture in MULTIMODAL:
        text, vision, more = MULTIMODAL[architecture]
        settings, auto = {"text_config": IDS | text, "vision_config": dict(vision), **more}, "ImageTextToText"
    else:
        settings, auto = IDS | (ARCHITECTURES | OTHERS)[architecture] | changes, "CausalLM"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    getattr(transformers, f"AutoModelFor{auto}").from_config(config).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    files = {"train_file": rows, "validation_file": rows, "output_dir": tmp_path / "run"}
    return files | OPTIMIZERS["adamw"] | {"learning_rate": 0.02, "max_steps": 3, "global_batch_size": 6}


def command(*words, **settings):
    (outcome,) = try_ranks(1, main, [*map(str, words), *flags(**settings)])
    assert outcome.error is None, outcome.output
    return outcome.value, outcome.output


def merged(run, **settings):
    code, output = command("export", run, "--merge", output_dir=run.parent / "merged", **settings)
    assert code == 0, output
    return run.parent / "merged", output


def assert_final_loss(model, run, rows=ROWS):
    with torch.no_grad():
        loss = mean_loss(model.eval(), make_tokenizer(), rows).item()
    assert loss == pytest.approx(read_json(run / "eval_results.json")["eval_loss"], rel=1e-5)


def assert_saved_alike(model, run, *, at=""):
    model.save_pretrained(theirs := run.parent / "theirs")
    names = {path.relative_to(theirs) for path in theirs.rglob("*.*")}
    assert [name for name in names if not (run / name).exists() and name.name != "README.md"] == []
    (file,) = (theirs / at).glob("*.safetensors")
    assert_same_weights(load_file(run / at / file.name), load_file(file), tolerance=1e-6)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "opt", "mamba", "mixtral", "qwen3_moe", "phi3"])
def test_the_folder_is_what_transformers_would_save(tmp_path, job, architecture):
    train(**job, model_name_or_path=save_model(tmp_path / "base", architecture))
    assert_final_loss(model := load(job["output_dir"], classifier=False), job["output_dir"])
    assert_saved_alike(model, job["output_dir"])
    assert (
        load_file(job["output_dir"] / "model.safetensors").keys()
        == load_file(tmp_path / "base/model.safetensors").keys()
    )


def class_for_inference(run):
    engine = truestep.init_inference(run)
    assert engine.generate(torch.tensor([[4, 5, 6]]), max_new_tokens=1).shape == (1, 4)
    return type(engine.module).__name__


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "ranks", "settings"),
    [
        ("gemma3", 2, {"zero_stage": 2}),
        ("mistral3", 1, {}),
        ("qwen3_5", 1, {}),
        ("mistral3", 1, {"lora_r": 2}),
        ("qwen3_5", 1, {"lora_r": 2}),
    ],
)
def test_a_multimodal_model_is_kept_whole(tmp_path, job, architecture, ranks, settings):
    base, run = save_model(tmp_path / "base", architecture), job["output_dir"]
    (base / "processor_config.json").write_text('{"patch_size": 4}')
    train(ranks, **job, model_name_or_path=base, **settings)
    folder = merged(run)[0] if "lora_r" in settings else run
    assert_final_loss(transformers.AutoModelForImageTextToText.from_pretrained(folder), run)
    before, after = (load_file(each / "model.safetensors") for each in (base, folder))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert (
        before.keys() == after.keys() and changed and not any("vis" in name or "proj" in name[:20] for name in changed)
    )
    assert (folder / "processor_config.json").read_text() == '{"patch_size": 4}'
    if architecture == "qwen3_5" and "lora_r" in settings:
        assert_final_loss(peft.AutoPeftModelForCausalLM.from_pretrained(run), run)
    assert run_ranks(1, class_for_inference, folder) == [read_json(base / "config.json")["architectures"][0]]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"lora_target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"lora_target_modules": ["q_proj", "embed_tokens"]}),
        ("falcon_h1", {}),
        ("phimoe", {}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"lora_dropout": 0.1}),
    ],
)
def test_an_adapter_and_its_merge_give_the_runs_loss(tmp_path, job, architecture, settings):
    base, run = save_model(tmp_path / "base", architecture), job["output_dir"]
    train(**job, model_name_or_path=base, lora_r=2, **settings)
    assert_final_loss(peft.PeftModel.from_pretrained(load(base, classifier=False), run), run)
    assert_final_loss(load(merged(run)[0], classifier=False), run)


def test_a_changed_base_model_is_refused(tmp_path, job):
    train(**job, model_name_or_path=(base := save_model(tmp_path / "base", "llama")), lora_r=2)
    save_model(base, "llama", initializer_range=0.2)
    export = ["export", str(job["output_dir"]), "--merge", "--output_dir", str(tmp_path / "merged")]
    assert run_ranks(1, main, export) == [2] and not (tmp_path / "merged").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "lora_r", "zero3"),
    [("llama", 0, False), ("qwen2", 0, True), ("llama", 2, False), ("qwen2", 2, False), ("llama", 2, True)],
)
def test_new_tokens_get_rows_that_are_trained(tmp_path, job, architecture, lora_r, zero3):
    base, run = save_model(tmp_path / "base", architecture, vocab_size=90), job["output_dir"]
    layout = {"deepspeed": json.dumps(always_sharded(3))} if zero3 else {}
    assert "gets new rows" in train(1 + zero3, **job, model_name_or_path=base, lora_r=lora_r, **layout)
    assert_final_loss(model := load(merged(run)[0] if lora_r else run, classifier=False), run)
    used = {token for row in ROWS for token in row["labels"][1:] if token >= 90}
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert len(layer.weight[sorted(used)].unique(dim=0)) == len(used) > 1  # they all began alike


def test_inference_names_a_token_that_the_model_lacks(tmp_path, tiny_model):
    files = {"input_file": write_rows(tmp_path / "in.jsonl", [{"text": "w92"}]), "output_file": tmp_path / "out.csv"}
    for name, labels in (("generate", None), ("predict", 2)):
        code, output = command(name, model_name_or_path=tiny_model("llama", labels=labels, vocab_size=90), **files)
        assert code == 2 and "outside the model's vocabulary of 90" in output


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_model_with_code_of_its_own_keeps_it(tmp_path, job, monkeypatch, lora_r):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, run = save_model_with_code(tmp_path / "base"), job["output_dir"]
    train(**job, model_name_or_path=base, lora_r=lora_r, trust_remote_code=True)
    folder = merged(run, trust_remote_code=True)[0] if lora_r else run
    shutil.rmtree(base)
    assert_final_loss(transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), run)


class Tuning(truestep.Trial):
    def __init__(self, context, base, config=None, name="default"):
        model = load(base, classifier=False)
        self.model = peft.get_peft_model(model, config, name)
        context.wrap(self.model, toy.plain_sgd)

    def train_data(self):
        return [torch.arange(4, 12) + shift for shift in range(8)]

    def loss(self, model, batch):
        return model(input_ids=batch, labels=batch).loss * len(batch)


def tune(folder, **options):
    with truestep.init(output_dir=folder, layout=truestep.Layout(compile="off"), report_to="none") as context:
        truestep.Trainer(trial := Tuning(context, **options), context).fit(truestep.Batch(3))
    trial.model.eval().save_pretrained(folder.parent / "theirs")


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["norm"]), "mine"),
        (peft.LoraConfig(r=2, use_dora=True), "default"),
        (peft.VeraConfig(r=2, target_modules=["q_proj"]), "default"),
        (peft.IA3Config(), "mine"),
        (peft.ShiraConfig(r=2, target_modules=["q_proj"]), "default"),
        (peft.PromptTuningConfig(**PROMPT), "default"),
        (peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=5), "mine"),
        (peft.PrefixTuningConfig(**PROMPT, prefix_projection=True, encoder_hidden_size=5), "default"),
    ],
    ids=lambda value: getattr(getattr(value, "peft_type", ""), "value", value),
)
def test_a_trials_adapter_is_what_peft_would_save(tmp_path, tiny_model, config, name):
    run_ranks(1, tune, tmp_path / "run", base=tiny_model("llama"), config=config, name=name)
    ours, theirs = (tmp_path / folder / name.replace("default", "") for folder in ("run", "theirs"))
    assert_same_weights(*(load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
    assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)
    code, output = command("generate", model_name_or_path=tmp_path / "run", prompt="w1", max_new_tokens=1)
    assert (code, "cannot be merged" in output) == ((2, True) if config.is_prompt_learning else (0, False))


@pytest.mark.gpu
def test_new_tokens_go_with_bf16_shards_and_an_adapter_on_the_head(tmp_path, job):
    base = save_model(tmp_path / "gpt2", "gpt2", vocab_size=90)
    train(
        2, **job | {"output_dir": tmp_path / "sharded"}, model_name_or_path=base, zero_stage=3, mixed_precision="bf16"
    )
    assert load(tmp_path / "sharded", classifier=False).lm_head.out_features == 97
    base = save_model(tmp_path / "llama", "llama", vocab_size=90)
    train(**job, model_name_or_path=base, lora_r=2, lora_target_modules=["q_proj", "lm_head"])
    assert_final_loss(load(merged(job["output_dir"])[0], classifier=False), job["output_dir"])


def built(how, base):
    auto = transformers.AutoModelForTokenClassification if how == "tagger" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(base)
    if how == "compiled":
        return torch.compile(model, backend="eager")
    if how == "add_adapter":
        model.add_adapter(peft.LoraConfig(r=2), "mine")
        return model
    if how == "resized":
        model.resize_token_embeddings(100, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="TOKEN_CLS" if how == "tagger" else None), "mine")
    if how == "unfrozen":
        model.model.model.norm.requires_grad_(True)
    return model.get_base_model() if how == "inside" else model


class Built(Tuning):
    def __init__(self, context, how, base):
        context.wrap(model := built(how, base), toy.plain_sgd)
        self.model = model

    def loss(self, model, batch):
        return model(input_ids=batch).logits.square().sum()

    @property
    def result(self):
        return self.model.eval()(input_ids=torch.arange(4, 9)[None]).logits.detach()


@pytest.mark.parametrize("how", ["unfrozen", "resized", "tagger", "compiled", "add_adapter"])
def test_a_model_built_in_another_way_is_saved_as_trained(tmp_path, tiny_model, how):
    run, options = tmp_path / "run", {"trial": Built, "trial_options": {"how": how, "base": tiny_model("llama")}}
    run_ranks(1, toy.fit, run, steps=1, **options)
    if how != "compiled":
        (run / "mine/README.md").write_text("mine")
    (expected,) = run_ranks(1, toy.fit, run, steps=2, **options)
    assert how == "compiled" or (run / "mine/README.md").exists()
    auto = transformers.AutoModelForTokenClassification if how == "tagger" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(run if how == "compiled" else merged(run)[0])
    torch.testing.assert_close(model(torch.arange(4, 9)[None]).logits, expected)


@pytest.mark.parametrize(("how", "words"), [("inside", "get_peft_model"), ("unfrozen", "would replace it")])
def test_a_model_that_would_be_lost_is_refused(tmp_path, how, words):
    options = {"trial": Built, "trial_options": {"how": how, "base": save_model(tmp_path, "llama")}}
    with pytest.raises(truestep.TrialError, match=words):
        run_ranks(1, toy.fit, tmp_path, overwrite=True, **options)


class Classifying(truestep.Trial):
    def __init__(self, context, base, given):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base, model_max_length=77)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        context.wrap(model, toy.plain_sgd, tokenizer=self.tokenizer if given == "to wrap" else None)
        if given == "saved":
            self.tokenizer.save_pretrained(context.output_dir)

    def train_data(self):
        return text_rows(8)

    def loss(self, model, batch):
        return model(
            **self.tokenizer(batch["first"], padding=True, return_tensors="pt"), labels=batch["label"]
        ).loss * len(batch["label"])


@pytest.mark.parametrize("given", ["to wrap", "saved", "not"])
def test_a_trials_classifier_loads_in_pipeline_and_predict(tmp_path, tiny_model, given):
    options = {"base": tiny_model("bert", head=False), "given": given}
    run_ranks(1, toy.fit, run := tmp_path / "run", steps=2, trial=Classifying, trial_options=options)
    assert read_json(run / "config.json")["architectures"] == ["BertForSequenceClassification"]
    assert (read_json(run / "tokenizer_config.json")["model_max_length"] == 77) == (given != "not")
    files = {
        "input_file": write_rows(tmp_path / "in.jsonl", [{"text": "w1 w2"}]),
        "output_file": tmp_path / "out.jsonl",
    }
    assert command("predict", model_name_or_path=run, compile="off", **files)[0] == 0
    (expected,) = transformers.pipeline("text-classification", str(run), device="cpu")("w1 w2")
    assert read_json(files["output_file"])["score"] == pytest.approx(expected["score"], rel=1e-5)


def test_a_diverged_model_is_neither_handed_over_nor_believed(tmp_path, tiny_model):
    rows, run = write_rows(tmp_path / "rows.jsonl", text_rows(8)), tmp_path / "run"
    job = {"model_name_or_path": tiny_model("bert", labels=3), "train_file": rows, "text_columns": "first"}
    code, output = try_train(**job, learning_rate=1e30, max_steps=8, output_dir=run)
    assert code == 1 and "not finite in any step after step 1" in output and not (run / "config.json").exists()
    files = {"input_file": rows, "text_columns": "first", "output_file": tmp_path / "out.jsonl", "compile": "off"}
    code, output = command("predict", model_name_or_path=run / "checkpoint-8", **files)
    assert code == 2 and "outputs are not finite" in output


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.gpu
@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}),
    ],
)
def test_rope_that_follows_the_length_is_each_examples_own(tmp_path, job, architecture, changes, packing):
    base = save_model(tmp_path / "base", architecture, **changes)
    rows = [{"input_ids": (ids := list(range(4, 4 + length))), "labels": ids} for length in (60, 30, 45)]
    write_rows(job["train_file"], rows)
    assert "depend on the batch" not in train(**job, model_name_or_path=base, packing=packing, max_seq_length=64)
    assert read_json(job["output_dir"] / "run.json")["packed"] == packing
    # A model for each row, since dynamic RoPE remembers the longest that it has seen.
    sums = [mean_loss(load(base, classifier=False), None, [row]).item() * (len(row["labels"]) - 1) for row in rows]
    assert read_steps(job["output_dir"])[0]["loss"] == pytest.approx(sum(sums) / 132, rel=1e-5)


class Hub(QuietHandler):
    """Serves `folders` by commit, with `main` at the last. Any other model is gated."""

    def do_HEAD(self):
        path, commits = self.path.partition("?")[0], list(self.server.folders)
        commit = next((commit for commit in commits if commit in path), commits[-1])
        file, headers = self.server.folders[commit] / path.rpartition("/")[2], {"X-Repo-Commit": commit}
        if "/team/model" not in path:
            status, headers, content = 401, {"X-Error-Code": "GatedRepo"}, b""
        elif path.startswith("/api/"):
            status, content = 200, json.dumps([] if "/tree/" in path else {"id": "team/model", "sha": commit}).encode()
        elif file.is_file():
            status, content = 200, file.read_bytes()
            headers["ETag"] = hashlib.sha1(content).hexdigest()
        else:
            status, content, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_GET = do_HEAD


def test_a_run_keeps_to_its_commit_on_the_hub(tmp_path, job):
    old, new, run, log = "a" * 40, "b" * 40, job["output_dir"], tmp_path / "log"
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not re.match("hf_|.*_proxy", name.lower())}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_TOKEN": "made-up",
        "HF_HOME": tmp_path / "hf",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with (
        server,
        log.open("a") as errors,
        subprocess.Popen([sys.executable, "-c", COMMANDS], stderr=errors, **pipes) as process,
    ):

        def run_command(*words, **settings):
            log.write_text("")
            print(json.dumps([*map(str, words), *flags(**settings)]), file=process.stdin, flush=True)
            return int(process.stdout.readline() or 1), log.read_text()

        job |= {"model_name_or_path": "team/model", "lora_r": 2, "compile": "off", "mixed_precision": "no"}
        server.folders = {old: save_model(tmp_path / "old", "llama")}
        assert run_command("train", **job)[0] == 0
        server.folders[new] = save_model(tmp_path / "new", "llama", initializer_range=0.2)
        assert run_command("train", **job | {"max_steps": 4})[0] == 0
        assert "content has changed" in run_command("train", **job | {"max_steps": 5}, model_revision=new)[1]
        assert run_command("export", run, "--merge", output_dir=tmp_path / "merged")[0] == 0
        code, output = run_command("train", **job | {"model_name_or_path": "team/gated"})
        server.shutdown()
    assert code == 2 and "it is gated" in output and "HF_TOKEN" in output
    assert read_json(run / "run.json")["model_commit"] == read_json(run / "adapter_config.json")["revision"] == old
    assert_final_loss(load(tmp_path / "merged", classifier=False), run)
