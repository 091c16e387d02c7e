"""With shared prefixes computed once, every engine takes the steps of plain PyTorch on one row at a time."""

import json

import pytest
import safetensors.torch

from tests.support.jobs import read_json, read_steps, train
from tests.support.models import write_rows
from tests.support.ranks import ON_CUDA
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.support.trees import tree_rows
from tests.tasks.test_exactness import ENGINES, check
from truestep.cli.data import run as show_data

pytestmark = pytest.mark.gpu

FEW, ALONE = {"micro_batch_tokens": 50}, {"per_device_train_batch_size": 1}
RECOMPUTED, COMPILED = {"gradient_checkpointing": True}, {"compile": "aot_eager"}
CASES = [
    ("llama", 1, "torch", {}),
    ("llama", 1, "torch", FEW | RECOMPUTED | {"compile": "inductor"}),
    ("mistral", 2, "torch", FEW),
    ("gemma2", 1, "zero0", FEW | COMPILED),
    ("gemma3_text", 2, "zero1", ALONE | RECOMPUTED),
    ("gpt2", 3, "zero2", FEW),
    ("opt", 2, "zero2-offload", {"gradient_accumulation_steps": 2}),
    ("llama", 2, "zero3", FEW | COMPILED | RECOMPUTED),
    ("gpt_neox", 3, "zero3-offload", ALONE),
    ("mixtral", 2, "fsdp", FEW),
    ("granite", 3, "fsdp", ALONE | COMPILED | {"dataloader_num_workers": 1}),
    ("llama", 2, "zero2", FEW | COMPILED),  # with idle passes, beside which ZeRO adds up gradients by their order
]


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES)), ids=[f"{each[0]}-{each[2]}" for each in CASES])
def test_random_trees_take_the_references_steps(tmp_path, tiny_model, number, case):
    architecture, ranks, engine, layout = case
    settings = {"classifier": False, "optimizer": "sgd", "ranks": ranks, **ENGINES[engine], **layout}
    system_prompt = range(4, 37 if ranks > 1 else 4)  # or each rank's few rows might share nothing

    def make(count, seed=0):
        return tree_rows(count, number + 100 * seed, system_prompt)

    run, _ = check(tmp_path, tiny_model(architecture), make=make, **settings)
    steps = read_steps(run)
    assert sum(line["computed_tokens"] for line in steps) < sum(line["tokens"] for line in steps)
    report = read_json(run / "compile.json")
    assert report["graph_breaks"] == 0 and report["graphs"] <= (10 if ON_CUDA else 6), report["reasons"]


@pytest.mark.parametrize(("precision", "engine"), [("bf16", "torch"), ("bf16", "zero3"), ("fp16", "zero2")])
def test_16_bits_agree_to_their_rounding(tmp_path, tiny_model, precision, engine):
    layout = ENGINES[engine] | FEW | {"mixed_precision": precision, "tolerance": 2e-2}
    check(tmp_path, tiny_model("mistral", head_dim=64), classifier=False, optimizer="sgd", make=tree_rows, **layout)


def job(tmp_path, folder, **flags):
    rows = write_rows(tmp_path / "rows.jsonl", tree_rows(16))
    return {"model_name_or_path": folder, "train_file": rows, "global_batch_size": 8, "max_steps": 3} | flags


@pytest.mark.parametrize(
    "recipe",
    [{"lora_r": 2}, {"lora_r": 2, "lora_target_modules": "q_proj"}, {"label_smoothing_factor": 0.2}],
    ids=lambda recipe: "-".join(recipe),
)
def test_switching_it_off_changes_only_the_tokens_computed(tmp_path, tiny_model, recipe):
    flags, runs = job(tmp_path, tiny_model("llama"), **OPTIMIZERS["sgd"], **FEW, **recipe), ("true", "false")
    for run in runs:
        train(**flags, share_prefixes=run, output_dir=tmp_path / run)
    shared, unshared = (read_steps(tmp_path / run) for run in runs)
    for ours, theirs in zip(shared, unshared, strict=True):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-5)
        assert ours["computed_tokens"] < ours["tokens"] == theirs["tokens"] == theirs["computed_tokens"]
    assert_same_weights(*(safetensors.torch.load_file(next((tmp_path / run).glob("*.safetensors"))) for run in runs))


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("architecture", "changes", "flags", "cause"),
    [
        ("gpt2", {"dropout": 0.1}, {}, "its dropout"),
        ("llama", {}, {"lora_r": 2, "lora_dropout": 0.1}, "its dropout"),
        ("mamba", {}, {}, "it is not packed"),
        ("mixtral", {}, {"router_aux_loss_coef": 0.1}, "the experts' balancing loss"),
        ("qwen2", DYNAMIC, {"max_seq_length": 120}, "its rotary frequencies"),
    ],
)
def test_where_it_cannot_be_exact_it_stays_off_and_says_why(tmp_path, tiny_model, architecture, changes, flags, cause):
    settings = job(tmp_path, tiny_model(architecture, **changes), **flags, max_steps=1)
    assert f", as {cause}" in train(**settings, output_dir=tmp_path / "run").partition("Not sharing prefixes")[2]
    assert all(line["computed_tokens"] == line["tokens"] for line in read_steps(tmp_path / "run"))


def test_the_data_command_tells_what_training_then_spares(tmp_path, tiny_model, capsys):
    flags = job(tmp_path, tiny_model("llama"), max_steps=2)
    train(**flags, output_dir=tmp_path / "run")
    tokens, computed = (
        sum(line[name] for line in read_steps(tmp_path / "run")) for name in ("tokens", "computed_tokens")
    )
    arguments = [str(flags["train_file"]), "--model_name_or_path", str(flags["model_name_or_path"])]
    show_data([*arguments, "--json"])
    assert json.loads(capsys.readouterr().out)["shared_prefixes"]["8"] == pytest.approx(1 - computed / tokens)
    show_data(arguments)
    assert f"{1 - computed / tokens:.0%} at a batch of 8" in capsys.readouterr().out
