"""Without an option, a model is trained, scored and exported rightly, or the run is refused."""

import functools
import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import truestep
from tests.determined import trials
from tests.support import toy
from tests.support.jobs import always_sharded, flags, read_json, read_steps, train
from tests.support.models import make_tokenizer, text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from truestep.cli.main import main

IDS = torch.arange(4, 20)[None]


def logits_of(model):
    with torch.no_grad():
        return model(IDS).logits


def served_logits(run):
    return logits_of(truestep.init_inference(run, dtype="float32"))


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("architecture", "precision", "kind"), [("llama", "no", "nf4"), ("gpt2", "bf16", "nf4"), ("llama", "no", "fp4")]
)
def test_a_merge_after_qlora_is_the_model_that_was_trained(tmp_path, tiny_model, architecture, precision, kind):
    wide = {"n_embd": 64, "n_head": 4} if architecture == "gpt2" else {"hidden_size": 192, "intermediate_size": 64}
    base, run, dtype = (
        tiny_model(architecture, **wide),
        tmp_path / "run",
        {"no": torch.float32, "bf16": torch.bfloat16}[precision],
    )
    job = {"train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)), "lora_r": 2, "learning_rate": 0.02}
    train(**job, model_name_or_path=base, load_in_4bit=True, mixed_precision=precision, max_steps=2, output_dir=run)
    for file in run.rglob("base_config.json") if kind != "nf4" else ():  # as a script's own quantization leaves it
        file.write_text(file.read_text().replace("nf4", kind))
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=bits, dtype=dtype, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
    for parameter in model.parameters():
        if hasattr(parameter, "quant_state"):
            parameter.quant_state.dtype = torch.float32
        else:
            parameter.data = parameter.data.float()
    expected = logits_of(peft.PeftModel.from_pretrained(model, run))
    if kind == "nf4":
        assert run_ranks(1, main, ["export", str(run), "--merge", "--output_dir", str(tmp_path / "merged")]) == [0]
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(logits_of(merged), expected, atol=1e-4 if precision == "no" else 0.04, rtol=0)
        assert "quantization_config" not in read_json(tmp_path / "merged/config.json")
    torch.testing.assert_close(run_ranks(1, served_logits, run)[0], expected, atol=1e-4, rtol=0)


class Reduced(toy.ToyTrial):
    def __init__(self, context, how):
        super().__init__(context)
        self.how, self.calls = how, 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def loss(self, model, batch):
        self.calls += 1
        model.shift = model.shift + 0.001 * self.calls * (self.how in ("sum", "scaled"))
        logits, labels = model(batch["ids"]), batch["labels"]
        entropy = functools.partial(nn.functional.cross_entropy, logits.flatten(0, 1), labels.flatten())
        count, noise = (labels != -100).sum(), lambda: torch.rand(len(logits), 1, 1)
        return {
            "default": entropy,
            "quotient": lambda: entropy(reduction="sum") / count,
            "fraction": lambda: entropy(reduction="sum") * (1 / len(labels)),
            "named": lambda: {"fit": entropy(reduction="sum"), "size": 0.1 * logits.square().mean()},
            "random": lambda: (logits - noise()).square().mean(),
            "penalty": lambda: torch.autograd.grad(entropy(), logits, create_graph=True)[0].square().mean(),
            "sum": lambda: entropy(reduction="sum"),
            "scaled": lambda: entropy() * count,
            "rows": lambda: sum(row.square().mean() for row in logits),
            "random rows": lambda: (logits - noise()).square().mean((1, 2)).sum(),
        }[self.how]()

    def train_step(self, window):
        super().train_step(window)
        return {"draw": torch.rand(()).item()}


def refusals(folder, ways, layout=None):
    found = []
    for how in ways:
        try:
            toy.fit(folder / how, layout, steps=2, trial=Reduced, trial_options={"how": how})
        except truestep.TrialError as error:
            found += [how] * ("`loss` returns a mean" in str(error))
    return found


def test_a_mean_for_a_loss_is_refused_and_a_sum_runs_as_without_the_check(tmp_path):
    means = ["default", "quotient", "fraction", "named", "random", "penalty"]
    assert run_ranks(1, refusals, tmp_path, [*means, "sum", "scaled", "rows", "random rows"]) == [means]
    assert_same_weights(toy.final_weights(tmp_path / "scaled"), toy.final_weights(tmp_path / "sum"))
    assert toy.figures(tmp_path / "scaled", ["draw"]) == toy.figures(tmp_path / "sum", ["draw"])


@pytest.mark.parametrize(
    "layout", [{"deepspeed": always_sharded(3)}, {"engine": "fsdp", "per_device_train_batch_size": 1}]
)
def test_sharded_ranks_refuse_a_mean_together(tmp_path, layout):
    assert run_ranks(2, refusals, tmp_path, ["default", "scaled"], layout) == [["default"]] * 2
    assert len(read_steps(tmp_path / "scaled")) == 2


def decaying_adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.5)


def fit_on_stage_0(folder):
    trials.fit(folder, 2, optimizer=decaying_adam, micro=8, bf16={"enabled": True})


def test_stage_0_in_bf16_takes_no_hidden_step(tmp_path):
    run_ranks(1, fit_on_stage_0, tmp_path)
    model, (_, inputs, targets) = trials.network().bfloat16(), trials.examples().tensors
    masters = {name: each.detach().float() for name, each in model.named_parameters()}
    optimizer = decaying_adam(masters.values())
    for rows in (slice(8), slice(8, 16)):
        loss = nn.functional.mse_loss(model(inputs[rows].bfloat16()).float(), targets[rows])
        for master, gradient in zip(masters.values(), torch.autograd.grad(loss, list(model.parameters())), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        model.load_state_dict(masters)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), masters)


def save_xlnet(folder, labels):
    sizes = {"vocab_size": 97, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "initializer_range": 0.3}
    config = transformers.XLNetConfig(**sizes, dropout=0, summary_last_dropout=0, pad_token_id=0, num_labels=labels)
    torch.manual_seed(0)
    (model := transformers.XLNetForSequenceClassification(config)).save_pretrained(folder)
    (tokenizer := make_tokenizer(encoder=True)).save_pretrained(folder)
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt")).logits[0].detach()


def test_xlnet_is_trained_scored_and_run_without_padding(tmp_path):
    alone, rows = save_xlnet(tmp_path / "model", 3), text_rows(6)
    file, logits = write_rows(tmp_path / "rows.jsonl", rows), torch.stack([alone(row["first"]) for row in rows])
    job = {"model_name_or_path": tmp_path / "model", "text_columns": "first"}
    train(
        **job,
        train_file=file,
        validation_file=file,
        global_batch_size=6,
        max_steps=1,
        learning_rate=0,
        output_dir=tmp_path / "run",
    )
    losses = [read_steps(tmp_path / "run")[0]["loss"], read_json(tmp_path / "run/eval_results.json")["eval_loss"]]
    expected = nn.functional.cross_entropy(logits, torch.tensor([row["label"] for row in rows])).item()
    assert losses == pytest.approx([expected] * 2, rel=1e-5)
    words = flags(**job, input_file=file, output_file=tmp_path / "out.jsonl", compile="off")
    assert run_ranks(1, main, ["predict", *words]) == [0]
    scores = [json.loads(line)["score"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert scores == pytest.approx(logits.softmax(1).amax(1).tolist(), rel=1e-4)


@pytest.mark.parametrize("layout", [{"ranks": 1}, {"ranks": 2, "engine": "fsdp"}])
def test_xlnet_takes_the_answers_of_a_pair_in_turn(tmp_path, layout):
    alone = save_xlnet(tmp_path / "model", 1)
    rows = [{"prompt": "w1 w2", "chosen": "w3 " * n + "w4", "rejected": f"w{n + 5}"} for n in (1, 4, 7)]
    job = {"model_name_or_path": tmp_path / "model", "train_file": write_rows(tmp_path / "rows.jsonl", rows)}
    train(**job, **layout, task="reward", global_batch_size=3, max_steps=1, output_dir=tmp_path / "run")
    expected = (
        sum(math.log1p((alone("w1 w2", row["rejected"]) - alone("w1 w2", row["chosen"])).exp()) for row in rows) / 3
    )
    assert read_steps(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-5)
